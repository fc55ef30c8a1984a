"""Helpful errors for code that calls a dialect's entry points as it called the source's."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, ParamSpec, TypeVar

import optax

from jaxoptim.core.errors import ConfigError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_STEP = "Take a step with params, state = jaxoptim.step(tx, grads, state, params)."
_REPLACEMENTS = {
    "step": f"Start with state = tx.init(params). {_STEP}",
    "backward": f"Get the gradients from jax.grad. {_STEP}",
    "zero_grad": "jax.grad gives new gradients each time, so remove the call.",
    "param_groups": "jaxoptim.metrics(state) has each group's rate.",
    "get_last_lr": "jaxoptim.metrics(state) has each group's rate.",
    "state_dict": "The state is what tx.init and each step return. Store it with jaxoptim.save.",
    "load_state_dict": "Use bridges.load for a torch checkpoint, or else jaxoptim.restore.",
    "share_memory": "jaxoptim.hogwild runs workers that share one state, as threads.",
}


def shows_usage(usage: str) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """A decorator that raises an error with `usage` if the arguments do not fit the signature."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def checked(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as error:
                raise ConfigError(f"{function.__name__}: {error}. {usage}") from None
            return function(*args, **kwargs)

        return checked

    return decorate


class _TorchMethodError(ConfigError, AttributeError):
    """Also an `AttributeError`, so that `hasattr` works."""


def _missing(name: str) -> NoReturn:
    if name not in _REPLACEMENTS:
        raise AttributeError(f"An optax transformation has no attribute {name!r}.")
    raise _TorchMethodError(f"An optax transformation has no {name}. {_REPLACEMENTS[name]}")


class Optimizer(optax.GradientTransformationExtraArgs):
    """A transformation that explains what to use if you access a method of a torch optimizer."""

    def __getattr__(self, name: str) -> NoReturn:
        _missing(name)


class OptimizerAndScheduler(Optimizer):
    """A transformation that can also be unpacked as `optimizer, scheduler`, as in recap.

    optax unpacks a transformation as `init, update`, so the two parts can also be called as those
    functions.
    """

    def __iter__(self) -> Iterator[Any]:
        return iter((_OptimizerPart(self.init, self.update), _SchedulerPart(self.update)))


class _OptimizerPart(Optimizer):
    def __call__(self, params: Any) -> Any:
        return self.init(params)


class _SchedulerPart(functools.partial[Any]):
    def step(self) -> None:
        """Does nothing, because each update advances the schedules."""

    def __getattr__(self, name: str) -> NoReturn:
        _missing(name)
