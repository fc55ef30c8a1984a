"""The public factories that share a name with one of optax's, and accept calls written for optax.

Each of optax's arguments is supported, accepted where it changes nothing, or refused with advice.
The registry holds the plain factories, which have only their sources' arguments.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeVar

import jax.numpy as jnp
import optax

from jaxoptim import optimizers
from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.registry import OPTAX_ONLY
from jaxoptim.transforms import lookahead as _lookahead
from jaxoptim.transforms import plateau as _plateau
from jaxoptim.transforms.slot_dtypes import with_slot_dtype

_P = ParamSpec("_P")
_T = TypeVar("_T")

_RENAMED = {
    "weight_decay_mask": "mask",
    "fast_optimizer": "tx",
    "sync_period": "k",
    "slow_step_size": "alpha",
    "rtol": "threshold",
}
# The argument that sets the dtype of the first moment, and that slot.
_MOMENT_DTYPES = {
    **dict.fromkeys(("adam", "adamw", "adamax", "nadam", "radam"), ("mu_dtype", "exp_avg")),
    **dict.fromkeys(("lamb", "lion"), ("mu_dtype", "exp_avg")),
    "muon": ("mu_dtype", "momentum_buffer"),
    "sgd": ("accumulator_dtype", "momentum_buffer"),
}
# The values with which optax computes what the factory does without the argument.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("eps_root", "initial_scale", "decay_offset", "atol", "min_scale"), (0,)),
    **dict.fromkeys(("eps_in_sqrt", "bias_correction", "adaptive", "reset_state"), (False,)),
    **dict.fromkeys(("factored", "multiply_by_parameter_scale", "scale_init_precond"), (True,)),
    **dict.fromkeys(("momentum", "weight_decay_rate", "consistent_rms"), (None,)),
    **dict.fromkeys(("muon_weight_dimension_numbers", "linesearch"), (None,)),
    "dtype_momentum": (None, jnp.float32, "float32"),
    "nesterov": (False,),
    "nadam.nesterov": (True,),
    "threshold": (5,),
    "accumulation_size": (1,),
    "preconditioning": ("frobenius",),
}
_MUON_ADAM = "Muon takes only matrices here. Give the rest jaxoptim.adamw, with jaxoptim.towers."
_INSTEAD = {
    **dict.fromkeys(("adam_b1", "adam_b2", "adam_eps_root", "adam_weight_decay"), _MUON_ADAM),
    "adam_learning_rate": _MUON_ADAM,
    "eps_root": "Of our factories, only adam and adamw have it.",
    "radam.nesterov": "jaxoptim.adam has it, without the rectification.",
    "nadam.nesterov": "Without it, this is jaxoptim.adam.",
    "eps_in_sqrt": "torch adds eps after the root.",
    "decay_rate": "Pass its negative as beta2_decay=.",
    "weight_decay_rate": "Pass weight_decay=, which is also multiplied by the rate.",
    "momentum": "jaxoptim.optimizer('Adafactor', 'transformers', beta1=...) has a momentum.",
    "multiply_by_parameter_scale": (
        "jaxoptim.optimizer('Adafactor', 'transformers', scale_parameter=False) does not scale."
    ),
    "linesearch": "Pass line_search_fn='strong_wolfe', or leave it out for no line search.",
    "muon_weight_dimension_numbers": "layout= says which axes are the rows and the columns.",
    "consistent_rms": "adjust_lr_fn='match_rms_adamw' matches a root mean square of 0.2.",
    "atol": "Pass it as threshold=, with threshold_mode='abs'.",
    "min_scale": "Pass the lowest rate itself as min_lr=.",
    "accumulation_size": "Average the metric yourself, and pass that.",
}


class _Unset:
    def __repr__(self) -> str:
        return "<optax's>"


_UNSET = _Unset()


class _CallError(ConfigError, TypeError):
    """It is a `TypeError` too, as for any call that does not fit its function."""


def _optax_compatible(factory: Callable[_P, _T]) -> Callable[_P, _T]:
    name, signature = factory.__name__, inspect.signature(factory)
    package = "optax" if hasattr(optax, name) else "optax.contrib"
    theirs = inspect.signature(getattr(optax if package == "optax" else optax.contrib, name))
    ours, positional = signature.parameters, _positional_names(signature)
    dtype_key, moment = _MOMENT_DTYPES.get(name, ("", ""))

    def refusal(key: str, value: Any) -> _CallError:
        if key not in theirs.parameters:
            return _CallError(f"{name} has no argument {key!r}. {suggestion(key, ours)}")
        instead = _INSTEAD.get(f"{name}.{key}", _INSTEAD.get(key, "Leave it out."))
        return _CallError(
            f"jaxoptim.{name} does not support optax's {key}={value!r:.60}. {instead} For optax's "
            f"own arithmetic, use {package}.{name}, which also works inside jaxoptim's wrappers."
        )

    @functools.wraps(factory)
    def call(*values: Any, **named: Any) -> _T:
        # Past the factory's own positional arguments, the order is optax's.
        order = [*positional, *_positional_names(theirs)[len(positional) :]]
        if len(values) > len(order):
            raise _CallError(f"{name} takes at most {len(order)} arguments by position.")
        arguments, named = {}, {k: v for k, v in named.items() if v is not _UNSET}
        for given, value in (*zip(order, values, strict=False), *named.items()):
            key = _RENAMED.get(given, given) if given in theirs.parameters else given
            if key in arguments:
                raise _CallError(f"{name} got {key} twice. Keep one.")
            if key in ours or key == dtype_key:
                arguments[key] = 0.0 if key == "momentum" and value is None else value
            elif key not in theirs.parameters or not _is_neutral(name, key, value):
                raise refusal(given, value)
        dtype = arguments.pop(dtype_key, None)
        try:
            bound = signature.bind(**arguments)
        except TypeError as error:
            usage = f"Call jaxoptim.{name}({', '.join(positional[:3])}, ...)."
            raise _CallError(f"{name}: {error}. {usage}") from None
        tx: Any = factory(*bound.args, **bound.kwargs)
        if dtype is not None:
            tx = with_slot_dtype(tx, moment, dtype, f"{name}: {dtype_key}")
        return tx

    # `optax.inject_hyperparams` takes only what the signature has.
    kind, hint = inspect.Parameter.KEYWORD_ONLY, Annotated[Any, OPTAX_ONLY]
    others = [key for key in {**theirs.parameters, dtype_key: None} if key and key not in ours]
    added = [inspect.Parameter(key, kind, default=_UNSET, annotation=hint) for key in others]
    vars(call)["__signature__"] = signature.replace(parameters=[*ours.values(), *added])
    call.__module__ = __name__  # Where pickle looks for it.
    return call


def _positional_names(signature: inspect.Signature) -> list[str]:
    return [key for key, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]


def _is_neutral(name: str, key: str, value: Any) -> bool:
    neutral = _NEUTRAL.get(f"{name}.{key}", _NEUTRAL.get(key, ()))
    is_array = hasattr(value, "ndim") and not isinstance(value, type | jnp.dtype)
    return not is_array and value in neutral


adadelta = _optax_compatible(optimizers.adadelta.adadelta)
adafactor = _optax_compatible(optimizers.adafactor.adafactor)
adagrad = _optax_compatible(optimizers.adagrad.adagrad)
adam = _optax_compatible(optimizers.adam.adam)
adamax = _optax_compatible(optimizers.adamax.adamax)
adamw = _optax_compatible(optimizers.adam.adamw)
lamb = _optax_compatible(optimizers.lamb.lamb)
lbfgs = _optax_compatible(optimizers.lbfgs.lbfgs)
lion = _optax_compatible(optimizers.lion.lion)
lookahead = _optax_compatible(_lookahead.lookahead)
muon = _optax_compatible(optimizers.muon.muon)
nadam = _optax_compatible(optimizers.nadam.nadam)
radam = _optax_compatible(optimizers.radam.radam)
reduce_on_plateau = _optax_compatible(_plateau.reduce_on_plateau)
rmsprop = _optax_compatible(optimizers.rmsprop.rmsprop)
rprop = _optax_compatible(optimizers.rprop.rprop)
sgd = _optax_compatible(optimizers.sgd.sgd)
