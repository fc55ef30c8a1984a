"""Short torch versions of the optimizers that `torch.optim` does not have.

They have the same state dicts as the originals. So parity and migrations can be checked on a
machine without the original packages.
"""

import pkgutil

from bridges.extras import naming_extras
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.registry import OPTIMIZERS, Entry

with naming_extras(__name__):
    import torch

    from bridges.references import (
        apex,
        cerebras,
        emmental,
        pretrained_bert,
        slm_lab,
        torchrec,
        transformers,
    )

__all__ = ["reference"]

_MODULES = {
    "torch": torch.optim,
    "apex": apex,
    "cerebras": cerebras,
    "emmental": emmental,
    "pretrained_bert": pretrained_bert,
    "slm_lab": slm_lab,
    "torchrec": torchrec,
    "transformers": transformers,
}


def reference(source: str, name: str) -> type[torch.optim.Optimizer]:
    """Returns the torch class that corresponds to `jaxoptim.optimizer(name, source)`.

    Args:
        source: The optimizer's source, such as "torch" or "cerebras".
        name: The optimizer's name in that source.

    Returns:
        The class, which takes the same arguments as the jaxoptim optimizer.

    Raises:
        jaxoptim.ConfigError: If the source has no such optimizer.
        jaxoptim.MigrationError: If the class cannot be imported.
    """
    entry = OPTIMIZERS.find(name, source)
    if entry.source in _MODULES and entry.torch_class is None:
        if not hasattr(_MODULES[entry.source], entry.name):
            raise MigrationError(f"torch {torch.__version__} has no {entry.name}. Upgrade torch.")
        return getattr(_MODULES[entry.source], entry.name)
    return _registered_class(entry)


def _registered_class(entry: Entry) -> type[torch.optim.Optimizer]:
    given = entry.torch_class
    blame = f"{entry.source}.{entry.name} was registered with torch_class={given!r}"
    try:
        kind = pkgutil.resolve_name(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, RuntimeError, ValueError) as error:
        if entry.factory.__module__.startswith("jaxoptim."):
            raise MigrationError(
                f"This needs the class {given}, which cannot be imported: {error}. Install its "
                "package. Reading a checkpoint does not need it."
            ) from error
        raise MigrationError(f"{blame}, which cannot be imported: {error}.") from error
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise MigrationError(f"{blame}. Give it a subclass of torch.optim.Optimizer.")
    return kind
