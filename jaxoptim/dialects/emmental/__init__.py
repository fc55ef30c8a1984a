"""The configs of Emmental and Bootleg. `jaxoptim.learn` replaces their training loop."""

from typing import NoReturn

from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.emmental.forms import KEYS as KEYS
from jaxoptim.dialects.emmental.forms import detect as detect
from jaxoptim.dialects.emmental.own_optimizer import build_optimizer
from jaxoptim.dialects.emmental.translation import translate

__all__ = ["build_optimizer", "translate"]

_READ = "recipe = jaxoptim.read_config(config), where config is a path, a mapping or parsed flags"
_LEARN = "jaxoptim.learn(model, recipe, loss_fn, {name: loader}, {task: weight}, evaluate=...)"
_REPLACEMENTS = {
    **dict.fromkeys(("init", "Meta", "parse_args_to_config"), _READ),
    **dict.fromkeys(("EmmentalLearner", "EmmentalModel", "EmmentalTask"), f"{_READ}, and {_LEARN}"),
}


def __getattr__(name: str) -> NoReturn:
    """Explains what to use instead of Emmental's own entry points."""
    if name in _REPLACEMENTS:
        raise ConfigError(f"jaxoptim has no {name}. Use {_REPLACEMENTS[name]}.")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
