"""Checks that a Flax model computes what a torch model does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax
import torch

from bridges.description.notes import Note
from bridges.description.tensors import Array
from bridges.description.weights import Weight
from bridges.formats.live_model import read_model
from bridges.layouts import Convert, Destination, Rename, find_destinations, join
from bridges.layouts.flax_model import read_target
from bridges.models import outputs
from bridges.models.calls import Pass
from bridges.models.flax_pass import FlaxModel, flax_pass
from bridges.models.outputs import bound_for, error_of, size
from bridges.models.pairing import pair_calls
from bridges.models.report import Gap, ModelReport
from bridges.models.torch_pass import torch_pass
from jaxoptim.core.errors import MigrationError, listing
from jaxoptim.core.names import named_leaves, nearest_in
from jaxoptim.training.run import Run

Destinations = Mapping[str, Sequence[Destination]]


def check_model(
    model: torch.nn.Module,
    flax_model: Any,
    torch_loss: Callable[[Any], Any],
    flax_loss: Callable[[Any], Any],
    *,
    run: Run | None = None,
    rename: Rename | None = None,
    convert: Convert | None = None,
) -> ModelReport:
    """Runs a torch model and its Flax port on one batch, and reports where they first differ.

        print(check_model(model, flax_model, lambda m: m(x).sum(), lambda m: m(y).sum(), run=run))

    It compares the loss, the output of each module and the gradient of each trained parameter. As
    in `check_parity`, the reference is torch in float64, and the bound depends on torch's own
    rounding error. Neither model is changed.

    Args:
        model: The torch model, at the run's step and with dropout turned off.
        flax_model: An NNX module, a Linen module, or Linen variables. If it does not have the run's
            weights yet, a copy with those weights is checked.
        torch_loss: A function from the torch model to its loss on a fixed batch.
        flax_loss: The same function for the Flax model. A Linen module is passed to it bound to its
            variables.
        run: The run that was made from `model` with `like=`. It records which leaf each weight went
            to. Without it, the weights are matched by name.
        rename: As for `from_torch`, if the Flax model was not filled from this torch model.
        convert: As for `from_torch`. A function that was passed there must be passed again.

    Returns:
        A report that is true if the models agree. Print it to see the likely cause of a difference.

    Raises:
        jaxoptim.MigrationError: If the models cannot be compared.
    """
    if not isinstance(run, Run | None):
        raise MigrationError(f"run is a {type(run).__name__}. Pass the jaxoptim.Run.")
    weights, ported, notes = read_model(model), FlaxModel(flax_model, run), list[str]()
    run = run or _run_of(flax_model)
    destinations = find_destinations(weights, run, rename, convert, list[Note]())
    values = _values(ported.leaves(), run, weights, destinations, notes)
    trained = [weight for weight in weights if weight.is_trainable and destinations[weight.name]]

    rounded = torch_pass(model, torch_loss, trained, exact=False)
    if not np.isfinite(rounded.loss):
        raise MigrationError(f"torch's own loss is {rounded.loss}. Use another batch.")
    exact = torch_pass(model, torch_loss, trained, exact=True)
    ours = flax_pass(
        ported, flax_loss, values, {p.name for w in trained for p in destinations[w.name]}
    )

    pairs = pair_calls(exact, ours, weights, destinations)
    gaps = outputs.output_gaps(exact, rounded, pairs)
    bounds = [bound_for(error_of(rounded.loss, exact.loss)), *(g.bound for g in gaps.values())]
    loss = Gap(error_of(ours.loss, exact.loss), max(bounds))
    gradients = _gradient_gaps(exact, rounded, ours, destinations, notes)
    # The loss is a mean, so it can agree by chance. Require the gradients to agree too.
    ends_alike = loss.ok and all(gap.ok for gap in gradients.values())
    unlike = outputs.with_other_boundaries(gaps, [exact.node] if ends_alike else [])
    if names := dict.fromkeys(call.name for call in gaps if call in unlike):
        notes.append(
            f"Left out, because Flax returns something else but agrees later: {listing(names)}."
        )

    first, by_name = None, dict[str, Gap]()
    for call, gap in ((call, gap) for call, gap in gaps.items() if call not in unlike):
        if first is None and (not gap.ok or outputs.has_other_epsilon(call, pairs[call])):
            first, notes = call.name, [*outputs.clues(call, pairs[call], gap, exact.calls), *notes]
        if by_name.setdefault(call.name, gap).ok:  # A module may be called again.
            by_name[call.name] = gap
    return ModelReport(loss, by_name, gradients, first, tuple(notes))


def _run_of(flax_model: Any) -> Run:
    target = read_target(getattr(flax_model, "variables", flax_model))
    return Run.start(target.params, optax.identity(), buffers=target.buffers)


def _in_torch_layout(destinations: Sequence[Destination], leaves: Mapping[str, Any]) -> Array:
    return join(destinations, [leaves[destination.name] for destination in destinations])


def _values(
    own: dict[str, Any],
    run: Run,
    weights: Sequence[Weight],
    destinations: Destinations,
    notes: list[str],
) -> dict[str, Any]:
    """Returns the weights to check: the Flax model's, or the run's if the model is not filled."""
    mapped = [weight for weight in weights if destinations[weight.name]]
    in_run = named_leaves(run.params) | named_leaves(run.buffers)
    names = [destination.name for weight in mapped for destination in destinations[weight.name]]
    if misfits := [n for n in names if n not in own or np.shape(own[n]) != np.shape(in_run[n])]:
        raise MigrationError(
            f"flax_model has no place for {listing(misfits)} of the run. Pass the model that was "
            "given as like= when the run was made."
        )

    def differing(leaves: Mapping[str, Any]) -> list[Weight] | None:
        if not all(_has_values(leaves[name]) for name in names):
            return None
        arrays = {name: np.asarray(leaves[name]) for name in names}
        return [w for w in mapped if not _holds(_in_torch_layout(destinations[w.name], arrays), w)]

    leaves, wrong = own, differing(own)
    # Constant weights, such as a new norm's, agree without having been filled.
    varied = {w for w in mapped if (x := w.tensor.read()).size and (x != x.flat[0]).any()}
    in_the_run = differing(in_run) if wrong is None or (wrong and varied <= set(wrong)) else None
    if in_the_run is not None and (wrong is None or len(in_the_run) < len(wrong)):
        leaves, wrong = in_run, in_the_run
        notes.append("flax_model does not hold the run's weights, so a copy that does was checked.")
    if wrong is None:
        raise MigrationError("flax_model has no values, and neither has the run. Migrate again.")
    if wrong:
        notes.append(
            f"{len(wrong)} of {len(mapped)} weights have other values in Flax: "
            f"{listing(weight.name for weight in wrong)}. Both models must be at the same step."
        )
    return {name: leaves[name] for name in names}


def _holds(array: Array, weight: Weight) -> bool:
    theirs = weight.tensor.read().astype(array.dtype, copy=False)
    return np.array_equal(array, theirs) or error_of(array, theirs.astype(float)) <= 1e-6


def _has_values(leaf: Any) -> bool:
    """False if the leaf is abstract, or if a step has donated it."""
    return not leaf.is_deleted() if isinstance(leaf, jax.Array) else isinstance(leaf, np.ndarray)


def _gradient_gaps(
    exact: Pass, rounded: Pass, ours: Pass, destinations: Destinations, notes: list[str]
) -> dict[str, Gap]:
    """Errors are relative to the model's largest gradient, as some gradients are only rounding."""
    scale = max(map(size, exact.gradients.values()), default=0.0) or 1.0
    own = {n: size(rounded.gradients[n] - each) / scale for n, each in exact.gradients.items()}
    bound, gaps, lost = bound_for(max(own.values(), default=0.0)), {}, []
    leaves = {name: np.asarray(leaf) for name, leaf in ours.gradients.items()}
    ends = {"": 0} | {call.name: index for index, call in enumerate(exact.calls)}
    for name in sorted(own, key=lambda name: -ends[nearest_in(name, ends) or ""]):
        gradient = _in_torch_layout(destinations[name], leaves)
        gaps[name] = gap = Gap(size(gradient - exact.gradients[name]) / scale, bound)
        # Rounding never makes a whole true gradient exactly 0, however small it is.
        if not gradient.any() and gap.error > (noise := min(bound, 100 * own[name] + 1e-12)):
            gaps[name] = Gap(gap.error, noise)
            lost.append(name)
    if lost:
        notes.append(f"No gradient reaches {listing(lost)} in Flax.")
    if lost and not any(leaf.any() for leaf in leaves.values()):
        notes.append("Make sure that flax_loss uses the model that it is given.")
    return gaps
