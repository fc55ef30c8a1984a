"""Reads the attributes of an object that `torch.save` wrote, such as `training_args.bin`.

It does not need torch, and it never imports or calls anything that the file names.
"""

import io
import pickle
import pickletools
import zipfile
from typing import Any

from jaxoptim.core.errors import ConfigError

ZIP_MAGIC = b"PK\x03\x04"
_MAX_BYTES = 2**17
_NO_CONFIG = (
    "This is a binary file, but not a saved config such as the Trainer's training_args.bin: {}. "
    "For a checkpoint, use bridges.load."
)


class _Inert:
    """Replaces every class and function in the pickle. It only records its arguments."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Ignores the items of a dict subclass."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def read_attributes(data: bytes) -> dict[str, Any]:
    """The attributes of the saved object. Enums are converted to their string values."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(name) as file:
                pickled = file.read(_MAX_BYTES)
        # The unpickler would allocate whatever a damaged index or length asks for.
        for operation, argument, _ in pickletools.genops(pickled):
            if operation.name.endswith("PUT") and (argument or 0) > len(pickled):
                raise ValueError("an index is out of range")
        saved = _Unpickler(io.BytesIO(pickled)).load()
    except Exception as error:  # A damaged archive or pickle can raise nearly anything.
        raise ConfigError(_NO_CONFIG.format(f"reading it gave {error!r:.100}")) from None
    if not (isinstance(saved, _Inert) and isinstance(saved.state, dict)):
        raise ConfigError(_NO_CONFIG.format("it holds no object with attributes"))
    return {key: _enum_value(value) for key, value in saved.state.items()}


def _enum_value(value: Any) -> Any:
    is_enum = isinstance(value, _Inert) and value.arguments and isinstance(value.arguments[-1], str)
    return value.arguments[-1] if is_enum else value
