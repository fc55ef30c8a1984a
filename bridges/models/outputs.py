"""Compares the outputs of a torch model's modules with those of their Flax counterparts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bridges.description.tensors import Array, Shape
from bridges.models.calls import Call, Pass
from bridges.models.report import Gap
from bridges.parity.optimizer import largest

_UNRELATED = 0.1
"""An error above this suggests that two modules do not return the same thing at all."""


def bound_for(own_error: float) -> float:
    """Returns the largest error that passes, if torch's own rounding error is `own_error`."""
    return 4 * own_error + 1e-6


def size(array: Any) -> float:
    """Returns the largest magnitude. NaN counts as infinite."""
    return float(largest(np.asarray(array)[None])[0])


def error_of(ours: Any, reference: Array, matters: Array | None = None) -> float:
    """max|x − x_torch| / max|x_torch| over the entries that matter. Equal infinities agree."""
    ours, where = np.asarray(ours, np.float64), ... if matters is None else matters
    with np.errstate(invalid="ignore"):
        gap = size(np.where(ours == reference, 0, ours - reference)[where])
    return gap / (size(np.where(np.isfinite(reference), reference, 0)[where]) or 1.0)


def output_gaps(exact: Pass, rounded: Pass, pairs: Mapping[Call, Call]) -> dict[Call, Gap]:
    """Returns the gap of each torch call that has a counterpart, in the order in which they end."""
    gaps, own_error = {}, 0.0
    for call, twin in itertools.zip_longest(exact.calls, rounded.calls):
        if call is None or not call.outputs:
            continue
        index = min(call.matters, default=0)
        if twin and call.node and twin.outputs[index].shape == call.outputs[index].shape:
            # Errors accumulate, and a single output may have a small rounding error by chance.
            own = error_of(twin.outputs[index], call.outputs[index], call.matters.get(index))
            own_error = max(own_error, own)
        if call in pairs and pairs[call].outputs:
            bound = bound_for(own_error)
            gaps[call] = Gap(_output_error(call, pairs[call], bound), bound)
    return gaps


def with_other_boundaries(gaps: Mapping[Call, Gap], agreed: Iterable[Any]) -> set[Call]:
    """Returns the calls whose counterpart returns something else, although later results agree.

    For example, a correct port may add a residual outside a module where torch adds it inside.
    `agreed` has further nodes of torch's graph at which the models agree. The search stops at a
    small difference, because that shows a real mistake whose effect is fading.
    """
    pending = [*agreed, *(call.node for call, gap in gaps.items() if gap.ok)]
    fading = {call.node for call, gap in gaps.items() if gap.bound < gap.error <= _UNRELATED}
    ancestors = set()
    while pending:
        if (node := pending.pop()) is not None and node not in ancestors and node not in fading:
            ancestors.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return {call for call, gap in gaps.items() if gap.error > _UNRELATED and call.node in ancestors}


def has_other_epsilon(call: Call, other: Call) -> bool:
    """Compares epsilons directly. On large inputs, their effect is smaller than rounding."""
    if call.epsilon is None or not isinstance(other.epsilon, float):
        return False
    return not math.isclose(call.epsilon, other.epsilon, rel_tol=1e-6)


def clues(call: Call, other: Call, gap: Gap, calls: Sequence[Call]) -> Iterator[str]:
    """Yields possible reasons why these two calls differ."""
    if other.name:
        yield f"It is torch's {call.kind}, and Flax's {other.name!r}."
    if has_other_epsilon(call, other):
        yield f"Its epsilon is {call.epsilon} in torch, but {other.epsilon} in Flax."
    if not any(a.size == b.size for a in call.outputs for b in other.outputs):
        theirs, ours = call.outputs[0].shape, other.outputs[0].shape
        yield f"Its shape is {theirs} in torch, but {ours} in Flax."
    if call.inner:
        yield "The modules in it that could be compared agree, so look at its own code."
    elif call.inputs and other.inputs:
        # A difference in the input counts only if it is large enough to explain the output's.
        error = _least_error(other.inputs, call.inputs[0], None, gap.bound)
        makers = [each for each in calls if each.node is call.source and not each.inner]
        if error <= max(gap.bound, min(gap.error, 1) / 100):
            yield "Its input agrees, so look at its settings and at how it uses its weights."
        elif call.source and makers and makers[0].name != call.name:
            maker = f"{makers[0].kind} {makers[0].name!r}"
            yield f"Its input differs already. In torch that comes from {maker}."
        else:
            yield "Its input differs already, so look at the code before it, such as an activation."


def _output_error(call: Call, other: Call, bound: float) -> float:
    """Returns the error of the first relevant output for which Flax has one of the same size."""
    for index in sorted(call.matters) or [0]:
        if any(each.size == call.outputs[index].size for each in other.outputs):
            return _least_error(other.outputs, call.outputs[index], call.matters.get(index), bound)
    return math.inf


def _least_error(
    arrays: Sequence[Array], reference: Array, matters: Array | None, bound: float
) -> float:
    least = math.inf
    for array in (each for each in arrays if each.size == reference.size):
        for arranged in _arrangements(array, reference.shape):
            if (least := min(least, error_of(arranged, reference, matters))) <= bound:
                return least
    return least


def _arrangements(array: Array, shape: Shape) -> Iterator[Array]:
    """Yields `array` in torch's shape, unchanged and with reordered axes, as for channels last."""
    yield array.reshape(shape)
    for order in itertools.islice(itertools.permutations(range(array.ndim)), 1, 720):
        if array.ndim != len(shape) or array.transpose(order).shape == shape:
            yield array.transpose(order).reshape(shape)
