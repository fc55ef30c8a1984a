"""The manifest: all of a checkpoint but its arrays, as JSON with a checksum."""

import json
import zlib
from typing import Annotated, Any, Self

import pydantic
from etils import epath

from jaxoptim.core.errors import CheckpointError, listing
from jaxoptim.core.names import named_leaves
from jaxoptim.training.checkpoint.containers import rebuild
from jaxoptim.training.checkpoint.leaves import Record

FORMAT = 2
MANIFEST = "jaxoptim.json"
TABLES = "tables"
"""The section of leaves that holds a recipe's long tables, and the name of that feature."""
_FEATURES = frozenset({TABLES})
"""What a manifest may list under `requires`. Later releases add to it, and keep the format."""

Fingerprint = tuple[int, int]
"""A file's size and CRC-32."""


class DamageError(CheckpointError):
    """A checkpoint that is not as it was saved."""


def damaged(path: epath.Path, cause: str) -> DamageError:
    """The error for the checkpoint in `path`."""
    return DamageError(
        f"The checkpoint in {path} is damaged: {cause}. Use another copy, or an earlier save."
    )


class Manifest(pydantic.BaseModel, frozen=True):
    """What docs/checkpoint-format.md describes. Keys that a later release adds are ignored."""

    format: int = pydantic.Field(exclude=True)
    requires: list[str] = []
    step: pydantic.StrictInt
    recipe: dict[str, Any] | None
    notes: list[str]
    origins: dict[str, tuple[str, str]]
    parts: dict[str, tuple[tuple[str, str, str], ...]] = {}
    position: Any = None
    state_axes: tuple[str | int, ...] = ()
    trees: dict[str, Any]
    leaves: dict[str, dict[str, Record]]
    files: dict[str, Fingerprint]
    arrays: Annotated[str, pydantic.Field(pattern=r"^(arrays-\d+)?$", exclude=True)] = ""
    """Format 1 has its arrays in this subfolder. Format 2 has them beside the manifest."""

    @pydantic.model_validator(mode="after")
    def _check_trees(self) -> Self:
        if missing := {"params", "buffers", "opt_state"} - set(self.leaves):
            raise ValueError(f"it lists no {listing(sorted(missing))}")
        for section in ("params", "buffers"):
            try:
                names = set(named_leaves(rebuild(self.trees[section], set())))
            except (AttributeError, LookupError, TypeError) as error:
                raise ValueError(f"the tree of its {section} is malformed: {error!r}") from None
            if names != set(self.leaves[section]):
                raise ValueError(f"its {section} are not those of its tree")
        return self


def write_manifest(path: epath.Path, fields: dict[str, Any]) -> None:
    """Writes the manifest that has `fields` into the folder `path`."""
    body = Manifest(format=FORMAT, **fields).model_dump(exclude_defaults=True)
    body = json.loads(json.dumps(body))  # As a reader will see it, for the checksum.
    document = {"format": FORMAT, "crc32": _checksum(body), "checkpoint": body}
    (path / MANIFEST).write_text(json.dumps(document))


def read_manifest(path: epath.Path) -> Manifest:
    """The manifest in the folder `path`, verified."""
    try:
        document = json.loads((path / MANIFEST).read_bytes())
        version = document["format"]
        if version > FORMAT:
            newer = f"has format {version!r:.40}, but this jaxoptim reads formats up to {FORMAT}"
        else:
            body = document["checkpoint"]
            if version < 1 or _checksum(body) != document["crc32"]:
                raise ValueError("it has changed since it was saved")
            unknown = sorted(set(body.get("requires", ())) - _FEATURES)
            if not unknown:
                return Manifest.model_validate(body | {"format": version})
            newer = f"uses {listing(unknown)}, which this jaxoptim does not know"
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        cause = f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}"
        raise damaged(path, f"{MANIFEST} is malformed ({cause:.200})") from None
    except _UNUSABLE as error:
        raise damaged(path, f"{MANIFEST} cannot be used ({error!s:.100})") from None
    raise CheckpointError(f"The checkpoint in {path} {newer}. Upgrade jaxoptim.")


_UNUSABLE = (
    *(FileNotFoundError, IsADirectoryError),
    *(AttributeError, KeyError, RecursionError, TypeError, ValueError),
)


def _checksum(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())
