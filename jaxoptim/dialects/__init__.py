"""The configs of other stacks, translated into recipes.

Each dialect is a module with two functions, which take a whole file or its optimizer section:
`translate(config, **facts) -> Recipe` and, for `read_config` alone, `detect(config) -> bool`. Facts
are what only a run knows, such as `steps_per_epoch`. A dialect also has the entry points that its
users know by name.
"""

import importlib
from types import ModuleType

SOURCES = ("recap", "cerebras", "consistency", "emmental", "slm_lab")

__all__ = ["cerebras", "consistency", "emmental", "recap", "slm_lab"]


def __getattr__(name: str) -> ModuleType:
    """Imports a dialect on first use, since its schemas take time to compile."""
    if name not in SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *SOURCES})
