"""Translates the configs of other training frameworks into recipes.

There is one module, called a dialect, for each source. It has:

- `translate(config, **facts) -> Recipe`, which accepts a whole config or its optimizer section.
  Facts are values that the config needs but does not contain, such as `steps_per_epoch`.
- `detect(config) -> bool` and `KEYS`, the top-level keys that the source knows. `read_config` uses
  these.
- Entry points with the names that the source uses, such as `build_optimizer`.
"""

import importlib
from types import ModuleType

SOURCES = ("recap", "cerebras", "consistency", "emmental", "slm_lab", "timm", "transformers")

__all__ = ["cerebras", "consistency", "emmental", "recap", "slm_lab", "timm", "transformers"]


def __getattr__(name: str) -> ModuleType:
    """Imports a dialect on first use, because its schemas take time to compile."""
    if name not in SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *SOURCES})
