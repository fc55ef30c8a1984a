"""Finds the settings in which a Flax layer may differ from the torch layer that fills it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from flax import nnx
from torch import nn

from bridges.description.notes import Level, Note
from bridges.description.weights import Use, Weight
from bridges.layouts.leaf_mapping import Destination
from jaxoptim.core.errors import MigrationError

Check: TypeAlias = Callable[[Use, Destination, Any], Iterable[Note]]
"""Takes a weight, its destination and the Flax layer or None.

Layer names are added to each note.
"""

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def flattening(
    weights: Sequence[Weight], destinations: Mapping[str, Sequence[Destination]]
) -> Iterator[Note]:
    """Yields a note for each Linear that may read a convolution's flattened output."""
    kernels = [(w, p) for w in weights for p in destinations[w.name][:1] if p.layout != "same"]
    matrices = [(weight, destination) for weight, destination in kernels if len(weight.shape) > 1]
    for (before, window), (weight, destination) in itertools.pairwise(matrices):
        if len(before.shape) > 2 and len(weight.shape) == 2 and destination.layout == "kernel":
            channels, inputs = window.shape[-1], weight.shape[1]
            if 1 < channels < inputs and inputs % channels == 0:
                yield _may_differ(
                    f"{weight.name!r} may read the flattened output of {before.name!r}, which is "
                    "(channel, y, x) in torch but (y, x, channel) in Flax.",
                    "Unless the Flax model moves the channels first, its outputs are wrong: pass "
                    "{convert}.",
                    convert={weight.name: f"flattened:{channels}"},
                )


def linear(use: Use, destination: Destination, ours: Any) -> Iterator[Note]:
    if destination.attribute == "weight" and destination.layout == "same":
        yield _may_differ(
            "A leaf named weight keeps torch's (out, in)",
            "For Flax's (in, out), give it the layout 'kernel' with {convert}.",
        )


def convolution(use: Use, destination: Destination, ours: Any) -> Iterator[Note]:
    if destination.attribute == "kernel":
        yield from _window(use.module, ours if isinstance(ours, nnx.Conv) else None)


def transposed_convolution(use: Use, destination: Destination, ours: Any) -> Iterator[Note]:
    if destination.attribute == "kernel":
        yield _may_differ(
            "A transposed convolution with padding p and window k needs "
            "padding=[(k − 1 − p, k − 1 − p + output_padding), ...] in Flax"
        )


def attention(use: Use, destination: Destination, ours: Any) -> Iterable[Note]:
    heads = use.module.num_heads
    if (
        destination.attribute == "kernel"
        and len(destination.shape) == 3
        and destination.shape[1] != heads
    ):
        raise MigrationError(
            f"{use.name!r} serves {heads} heads, but {destination.name!r} of the Flax model has "
            f"{destination.shape[1]}. Set num_heads={heads}."
        )
    return ()


def norm(use: Use, destination: Destination, ours: Any) -> Iterator[Note]:
    """Checks a norm. It also runs on unknown layers, whose leaves may show that they are norms."""
    theirs = use.module
    if destination.attribute == "scale" or (
        destination.attribute == "var" and hasattr(theirs, "eps")
    ):
        yield from _epsilon(theirs, ours if hasattr(ours, "epsilon") else None)
    if destination.attribute == "var" and destination.is_buffer:
        yield from _momentum(theirs, ours if isinstance(ours, nnx.BatchNorm) else None)
    if isinstance(theirs, nn.GroupNorm) and isinstance(ours, nnx.GroupNorm):
        yield from _compare("num_groups", theirs.num_groups, ours.num_groups)


def _may_differ(text: str, remedy: str = "", **values: Any) -> Note:
    return Note(text, remedy, Level.ASSUMPTION, **values)


def _compare(setting: str, needed: Any, actual: Any) -> Iterator[Note]:
    close = isinstance(needed, float) and math.isclose(needed, actual, rel_tol=1e-6)
    if needed != actual and not close:
        yield Note(
            f"The Flax layer has {setting}={actual}, but needs {setting}={needed} to match torch",
            level=Level.WARNING,
        )


def _epsilon(theirs: Any, ours: Any) -> Iterator[Note]:
    eps = getattr(theirs, "eps", getattr(theirs, "variance_epsilon", None))
    if eps is None and isinstance(theirs, nn.RMSNorm):
        eps = torch.finfo(theirs.weight.dtype).eps
    if not isinstance(eps, float) and ours is not None:
        if ours.epsilon != 1e-5 or isinstance(ours, nnx.RMSNorm):
            yield _may_differ(
                "The weights do not record a norm's epsilon. LayerNorm's eps is 1e-5 by default in "
                f"torch, and the Flax layer has epsilon={ours.epsilon}"
            )
    elif not isinstance(eps, float):
        yield _may_differ(
            "Check the epsilon of these norms, which the weights do not record. LayerNorm's eps "
            "is 1e-5 by default in torch and 1e-6 in Flax"
        )
    elif ours is not None:
        yield from _compare("epsilon", eps, ours.epsilon)
    elif eps != (default := 1e-5 if isinstance(theirs, BATCH_NORMS) else 1e-6):
        yield _may_differ(
            f"{type(theirs).__name__} has eps={eps:g} in torch, and Flax's default is {default:g}. "
            f"Pass epsilon={eps:g} for"
        )


def _momentum(theirs: Any, ours: Any) -> Iterator[Note]:
    if not isinstance(theirs, BATCH_NORMS):
        if ours is None or ours.momentum != 0.9:
            yield _may_differ(
                "BatchNorm's momentum is 0.99 by default in Flax, where torch's default needs 0.9"
            )
    elif theirs.momentum is None:
        yield Note(
            "BatchNorm has momentum=None in torch, a cumulative average, which Flax lacks",
            level=Level.WARNING,
        )
    elif ours is not None:
        yield from _compare("momentum", round(1.0 - theirs.momentum, 12), ours.momentum)
    elif theirs.momentum != 0.01:
        yield _may_differ(
            f"BatchNorm's momentum is 0.99 by default in Flax. Pass "
            f"momentum={1 - theirs.momentum:g}, which is 1 minus torch's, for"
        )
    # No warning: every BatchNorm has this difference, and the training loss does not depend on it.
    yield Note(
        "Flax's BatchNorm averages the biased variance and torch's the unbiased one, so running "
        "variances will settle lower by a factor of (n − 1)/n, where n is the number of values "
        "per channel in a batch"
    )


def _window(theirs: Any, ours: Any) -> Iterator[Note]:
    rank = len(theirs.kernel_size)
    spans = [d * (k - 1) for k, d in zip(theirs.kernel_size, theirs.dilation, strict=True)]
    named = {"same": [(s // 2, s - s // 2) for s in spans], "valid": [(0, 0)] * rank}
    needed = named.get(theirs.padding) or [(p, p) for p in theirs.padding]
    # With a stride, the padding that "SAME" adds depends on the size of the input.
    same_will_do = needed == named["same"] and (set(theirs.stride) == {1} or not any(spans))
    if ours is None:
        if not same_will_do:
            yield _may_differ(f"Flax's Conv pads 'SAME' by default. Pass padding={needed} for")
        return
    yield from _compare("strides", tuple(theirs.stride), _each(ours.strides or 1, rank))
    dilation = _each(ours.kernel_dilation or 1, rank)
    yield from _compare("kernel_dilation", tuple(theirs.dilation), dilation)
    if theirs.padding_mode != "zeros" or (ours.padding == "SAME" and same_will_do):
        return
    actual = named["valid"] if ours.padding == "VALID" else repr(ours.padding)
    if not isinstance(ours.padding, str):
        actual = [_each(side, 2) for side in _each(ours.padding, rank)]
    yield from _compare("padding", needed, actual)


def _each(setting: Any, count: int) -> tuple[Any, ...]:
    return (setting,) * count if isinstance(setting, int) else tuple(setting)
