"""The pipeline that `load`, `from_torch` and `inspect` share."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from bridges import schedulers, sources
from bridges.description.notes import Level, Note, Question
from bridges.description.runs import (
    Progress,
    SavedOptimizer,
    SavedRun,
    SavedWeights,
    Scaling,
    TorchGroup,
    TorchRun,
)
from bridges.resolve import cautions, groups, progress
from bridges.resolve.average import with_average
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.model import Model, check_separate, note_lost_ties, resolve_model
from bridges.resolve.optimizer_class import resolve_class
from bridges.resolve.options import Options
from bridges.resolve.parameter_names import frozen_in_file, with_names
from bridges.resolve.positionless import epoch_length, positionless_progress
from bridges.resolve.progress import Counts
from bridges.resolve.rates import group_arguments, saved_schedulers
from bridges.resolve.recipe import split_by_recipe
from bridges.sources.torch_optimizer import TorchOptimizer
from jaxoptim.core.errors import MigrationError


class Resolution:
    """Resolves a saved run in stages.

    Each property determines one thing, or raises. It depends on as few other properties as
    possible. `load` reads `run`, so it raises the first question. `inspect` reads each property, so
    it can list all questions.
    """

    def __init__(self, saved: SavedRun, options: Options) -> None:
        self.notes = [note for note in saved.notes if not options.answers(note)]
        if options.optimizer is False:
            cautions.check_unused(options)
            saved = dataclasses.replace(saved, optimizers=(), schedulers={}, scaling=None)
        else:
            options = options.completed_by(saved.loop, self.notes)
        self.saved, self.options, self._is_live = saved, options, saved.kinds is not None

    @functools.cached_property
    def kinds(self) -> Sequence[TorchOptimizer | None]:
        """The class of each optimizer, or None if only a recipe can determine it."""
        saved, recipe = self.saved, self.options.recipe
        if saved.kinds is not None:
            return saved.kinds
        if not saved.optimizers and self.options.optimizer is not False:
            has_weights = isinstance(saved.weights, SavedWeights) and saved.weights.tensors
            what = "weights, but no" if has_weights else "neither weights nor"
            raise Question(
                f"It holds {what} optimizer state.",
                "If that was saved separately, pass both files, as [model_file, optimizer_file]. "
                "To load only the weights, pass {optimizer}.",
                optimizer=False,
            )
        hints = [kind for kind in sources.BUILT_IN if str(kind) == saved.loop.optimizer]
        if recipe is not None:
            hints = [sources.kind_of_group(group) for group in recipe.groups if group.optimizer]
        return [
            resolve_class(each, given, hints, self.notes) if each.has_settings else None
            for each, given in zip(saved.optimizers, self._given, strict=True)
        ]

    @functools.cached_property
    def model(self) -> Model:
        return resolve_model(self.saved, self.options.model, self.options.base, self.notes)

    def named(self, kinds: Sequence[TorchOptimizer | None]) -> Sequence[SavedOptimizer]:
        """Returns the optimizers with their parameters' names. Known classes help to find them."""
        saved, weights = self.saved.optimizers, self.saved.weights
        if not saved or not isinstance(weights, SavedWeights):
            return saved
        return with_names(saved, kinds, self.model, weights, self.options, self.notes)

    @functools.cached_property
    def optimizers(self) -> list[ResolvedOptimizer]:
        found, recipe = list[ResolvedOptimizer](), self.options.recipe
        for saved, kind, given in zip(self.named(self.kinds), self.kinds, self._given, strict=True):
            if kind is None:
                found += split_by_recipe(saved, self.model, recipe)
                continue
            groups.check_settings(saved, kind)
            saved = (
                saved if self._is_live else groups.completed(saved, kind, given, recipe, self.notes)
            )
            found.append(ResolvedOptimizer(saved, kind, self.model.params))
        return found

    @functools.cached_property
    def schedulers(self) -> Sequence[Sequence[Any]]:
        """The schedulers of each optimizer, if schedulers set its rate."""
        saved, options = self.saved, self.options
        if (
            options.recipe
            or options.rate is not None
            or not any(each.kind.reads_rate(each.saved.groups) for each in self.optimizers)
            or not all(o.has_settings for o in saved.optimizers)
        ):
            return [[] for _ in self.optimizers]
        if self._is_live or not saved.optimizers:
            return [each.schedulers for each in saved.optimizers]
        return saved_schedulers(
            saved,
            options,
            lambda: self._counted,
            lambda: epoch_length(self._counts, self._scaling, self.notes),
            self.notes,
        )

    @functools.cached_property
    def progress(self) -> Progress:
        saved, options = self.saved, self.options
        if not saved.optimizers:
            return Progress(0, 0)
        counts = self._counts
        is_own = options.recipe is None and options.rate is None
        live = self.schedulers if is_own else [each.schedulers for each in saved.optimizers]
        positions = [
            schedulers.position_of(s) for own in live for s in own if not schedulers.is_plateau(s)
        ]
        positionless = [s for own in live for s in own if isinstance(s, schedulers.Positionless)]
        if is_own and positionless:
            return positionless_progress(counts, positionless, self._scaling, self.notes)
        if is_own:
            return counts.with_schedulers(positions, self.notes)
        states = (state for state in saved.schedulers.values() if not schedulers.is_plateau(state))
        position = next(iter([*positions, *map(schedulers.position_in, states)]), None)
        if options.recipe is None:
            return counts.by_hand(position, self.notes)
        return counts.under(options.recipe, position)

    @functools.cached_property
    def run(self) -> TorchRun:
        """The fully resolved run."""
        resolved, options, scaling = self.optimizers, self.options, self._scaling
        note_lost_ties(self.model, groups.listed_weights(resolved), self.notes)
        found, params = self._groups(), self.model.params
        check_separate(self.model.weights, {weight for group in found for weight in group.slots})
        for each in resolved:
            for group, states in each.groups:
                for weight, state in states.items():
                    weight.tensor = each.kind.trained_values(group, weight.tensor, state)
        masters = {
            params[n]: tensor for each in resolved for n, tensor in each.saved.masters.items()
        }
        holds = (
            self.saved.loop.holds_schedules and progress.calls_per_step(options.accumulation) == 1
        )
        settings = {
            "max_norm": options.max_norm,
            "norm_type": options.norm_type,
            "clip_value": options.clip_value,
            "adaptive_clip": options.adaptive_clip,
            "loss_scale": scaling and scaling.settings,
            "master_weights": bool(masters),
            "accumulation": options.accumulation,
            "hold_schedules": holds and scaling is not None,
        }
        run = TorchRun(
            self.model.weights,
            found,
            masters,
            {params[name]: tensor for each in resolved for name, tensor in each.saved.slow.items()},
            scaling,
            self.progress,
            settings,
            options.recipe,
            all(each.has_settings for each in self.saved.optimizers),
            self.notes,
        )
        self.notes += cautions.about_run(run, self.saved, options)
        self.notes += cautions.about_weights(run, resolved)
        return with_average(run, self.saved, options, self.notes)

    @functools.cached_property
    def _given(self) -> list[Any]:
        return self.options.each("optimizer", len(self.saved.optimizers))

    @functools.cached_property
    def _counted(self) -> int | None:
        return groups.counted_updates(self.optimizers)

    @property
    def _counts(self) -> Counts:
        is_scaled = self._scaling is not None
        return Counts(self._counted, self.saved.loop, is_scaled, self.options)

    @functools.cached_property
    def _scaling(self) -> Scaling | None:
        own = [each.scaling for each in self.saved.optimizers if each.scaling is not None]
        if own and self.saved.scaling is not None:
            raise MigrationError("The optimizer has its own loss scale. Leave scaler= out.")
        if len(set(own)) > 1:
            text = "The optimizers have different loss scales. All now share the smallest."
            self.notes.append(Note(text, level=Level.ASSUMPTION))
        return min(own, key=lambda each: each.scale, default=self.saved.scaling)

    def _groups(self) -> list[TorchGroup]:
        saved, options, found = self.saved, self.options, list[TorchGroup]()
        frozen = {weight for weight in self.model.weights if weight.is_frozen}
        if not self._is_live:
            frozen |= frozen_in_file(self.optimizers, self.model, options, self.notes)
        labels = iter(groups.labels_of(self.optimizers))
        for each, own in zip(self.optimizers, self.schedulers, strict=True):
            arguments = group_arguments(each, own, self.progress, saved.loop, options, self.notes)
            # A recipe has the plateau's settings, and the file has what it remembers.
            candidates = own if options.recipe is None else saved.schedulers.values()
            plateau = next(filter(schedulers.is_plateau, candidates), None)
            found += groups.torch_groups(
                each, arguments, labels, plateau, frozen, self.progress.updates
            )
        return found
