"""Decides whether the run continues an average of the weights, and with which settings."""

import dataclasses
from collections.abc import Mapping, Sequence

from bridges.description.names import bare, bare_names, common_prefix
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedAverage, SavedRun, TorchRun
from bridges.description.tensors import Tensor
from bridges.description.weights import Weight
from bridges.resolve.options import Options
from jaxoptim.core.errors import listing
from jaxoptim.transforms.averaging import Average, samples_after

_LATER = "To start an average, pass a recipe that has one to run.with_optimizer."


def with_average(run: TorchRun, saved: SavedRun, options: Options, notes: list[Note]) -> TorchRun:
    """Adds the saved average to `run`, if its settings are known or given."""
    average, given = saved.average, options.average
    if given is not None and given is not False and not isinstance(given, Average):
        given = Average(given)
    in_recipe = options.recipe and options.recipe.average
    if in_recipe and given not in (None, in_recipe):
        raise Question("", "{recipe} holds the settings of an average. Leave {average} out.")
    if average is None:
        if given:
            raise Question(
                "It holds no average of the weights.", f"Leave {{average}} out. {_LATER}"
            )
        if in_recipe:
            text = "The recipe has an average, but none was saved. A new average is started."
            notes.append(Note(text, level=Level.WARNING))
        return run
    settings = given or in_recipe or average.settings
    if given is False or settings is None or not saved.optimizers:
        text = f"Left behind: the average of the weights under {average.origin}."
        remedy = "To continue it, pass its decay or a jaxoptim.Average as {average}."
        notes.append(Note(text, remedy if given is None and saved.optimizers else ""))
        return run
    trained = [weight for group in run.groups for weight in group.slots]
    tensors = _by_weight(average, trained)
    samples = _samples(average, settings, run.progress.updates, tensors)
    text = f"The average under {average.origin} continues with {settings}."
    notes.append(Note(text, "Read it with jaxoptim.averaged_params."))
    expected = samples_after(settings, run.progress.updates)
    if settings is average.settings and run.progress.updates and abs(samples - expected) > 1:
        text = f"The average has {samples} samples, but {expected} were expected."
        remedy = (
            "If the loop does not update it at each step, pass a jaxoptim.Average as {average}."
        )
        notes.append(Note(text, remedy, Level.WARNING))
    if buffers := [w.name for w in run.weights if w.is_buffer and w.tensor.is_inexact]:
        text = (
            f"Buffers are not averaged, so the averaged model uses the current {listing(buffers)}."
        )
        notes.append(Note(text, level=Level.ASSUMPTION))
    resolved = {**run.settings, "average": settings}
    return dataclasses.replace(run, settings=resolved, average=tensors, samples=samples)


def _by_weight(average: SavedAverage, trained: Sequence[Weight]) -> dict[Weight, Tensor]:
    tensors = {new: average.tensors[name] for name, new in bare_names(average.tensors).items()}
    prefix = common_prefix([bare(weight.name) for weight in trained], tensors) or ""
    found = {w: tensors.get(w.name) or tensors.get(prefix + bare(w.name)) for w in trained}
    fitting = {w: t for w, t in found.items() if t is not None and t.shape == w.shape}
    if missing := [weight.name for weight in trained if weight not in fitting]:
        text = f"The average under {average.origin} has nothing that fits {listing(missing)}."
        raise Question(text, "Use the average of this model, or pass {average}.", average=False)
    return fitting


def _samples(
    average: SavedAverage, settings: Average, updates: int, tensors: Mapping[Weight, Tensor]
) -> int:
    is_uncounted = not updates and (
        bool(average.samples) or not all(w.tensor.equals(t) for w, t in tensors.items())
    )
    needs_samples = average.samples is None and (settings.warmup_power or settings.decay is None)
    if is_uncounted and (needs_samples or settings.start or settings.every > 1):
        text = "The average depends on the number of updates, and nothing has counted them."
        raise Question(text, "Pass the number of updates so far as {step}.")
    if average.samples is not None:
        return average.samples
    return 1 if is_uncounted else samples_after(settings, updates)
