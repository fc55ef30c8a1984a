"""Fills the torch object that keeps an average of the weights."""

import dataclasses
from typing import Any

import torch

from bridges.description.notes import Note
from bridges.export.live_objects import Export
from bridges.layouts import Convert, Rename, Stacking
from bridges.sources import averager_of
from jaxoptim.core.errors import MigrationError
from jaxoptim.core.names import with_leaves
from jaxoptim.core.state import find_states
from jaxoptim.training.counts import number
from jaxoptim.training.run import Run
from jaxoptim.transforms.averaging import Average, AverageState, wide_averages


class AverageExport:
    """Computes and checks everything before it is written, as `Export` does."""

    def __init__(
        self,
        run: Run,
        given: Any,
        rename: Rename | None,
        convert: Convert | None,
        stacking: Stacking,
    ) -> None:
        self._averager = averager = averager_of(given)
        if not (nodes := find_states(run.opt_state, AverageState)):
            raise MigrationError("The run keeps no average of its weights. Leave average= out.")
        ours, theirs = run.recipe and run.recipe.average, averager.settings
        if ours and theirs and _decay(ours) != _decay(theirs):
            raise MigrationError(
                f"The run has {ours}, but this {type(given).__name__} has {theirs}. Build it with "
                "the run's settings."
            )
        params = with_leaves(run.params, wide_averages(run.opt_state, run.params))
        averaged = dataclasses.replace(run, params=params)
        self._weights = Export(
            averaged, averager.module, None, None, None, rename, convert, stacking, None
        )
        self._samples, self.notes = number(nodes[0].samples), self._weights.notes

    def write(self) -> dict[str, Any]:
        """Writes the average and its count, and returns a copy of the state dict."""
        self._weights.write()
        if self._averager.samples is not None:
            self._averager.samples.fill_(self._samples)
        state = self._averager.holder.state_dict()
        return {key: v.clone() if torch.is_tensor(v) else v for key, v in state.items()}


def _decay(settings: Average) -> Average:
    """Returns the settings that the object controls. The loop controls when samples are taken."""
    decay = settings.decay and round(settings.decay, 12)
    return dataclasses.replace(settings, decay=decay, start=0, every=1, copy_first=False)


def average_left_behind(run: Run) -> list[Note]:
    """Returns the note for a run with an average, if no object was passed to receive it."""
    note = Note("The run's average of the weights was left behind.", "To keep it, pass {average}.")
    return [note] if find_states(run.opt_state, AverageState) else []
