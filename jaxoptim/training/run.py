"""`Run`: a training run at one step."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.training import train_state

from jaxoptim.core import compat
from jaxoptim.core.errors import ConfigError, MigrationWarning, TreeError
from jaxoptim.core.fields import PositiveCount, ScalarOrSchedule, checked
from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.state import RuleState, find_states
from jaxoptim.recipe.recipe import Recipe, built_from, trains_alike
from jaxoptim.training import linen_glue, new_rate, nnx_glue
from jaxoptim.training.counts import count_calls, count_pending, count_updates, in_own_unit
from jaxoptim.training.devices import mesh_of, replicated, shardings_of
from jaxoptim.training.new_optimizer import state_for
from jaxoptim.training.sharded_runs import moved_to_mesh, sharded_for
from jaxoptim.transforms import packing
from jaxoptim.transforms.accumulation import schedules_count_calls
from jaxoptim.transforms.restarts import forget_rate
from jaxoptim.transforms.shard_state import shard_state, state_axes_of

Parts: TypeAlias = Mapping[str, tuple[tuple[str, str, str], ...]]

_WARNING = "Warning: "


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """Everything that a training run needs to continue.

    Attributes:
        params: The parameters: a flat `{torch name: array}`, or the tree of a Flax model.
        buffers: The arrays that are not trained, such as running statistics, in the same form. For
            a Linen model, these are the other collections: `{"params": run.params, **run.buffers}`.
        tx: The optimizer, including its schedules and clipping.
        opt_state: The state of `tx`.
        step: The number of steps so far. Normally a step is one call of `tx.update`. A run that was
            migrated from torch with accumulation continues to count updates, as torch did. The unit
            stays the same through Flax and checkpoints. See also `updates` and `calls`.
        recipe: A description of `tx` as plain data, or None if `tx` was built by hand.
        notes: Sentences about what was inferred, approximated or dropped. Read them after a
            migration.
        origins: The torch name and the layout of each leaf that was migrated into a Flax model.
            `bridges.to_torch` uses them.
        parts: Like `origins`, for leaves that stack or join several torch tensors. Each part has a
            torch name, a layout, and an index into the leaf, such as "3,0:16,0:64".
    """

    params: Tree = dataclasses.field(repr=False)
    buffers: Tree = dataclasses.field(repr=False)
    tx: optax.GradientTransformationExtraArgs = dataclasses.field(repr=False)
    opt_state: Any = dataclasses.field(repr=False)
    step: int
    recipe: Recipe | None = None
    notes: tuple[str, ...] = ()
    origins: Mapping[str, tuple[str, str]] = dataclasses.field(default_factory=dict, repr=False)
    parts: Parts = dataclasses.field(default_factory=dict, repr=False)

    @property
    def updates(self) -> int:
        """The number of optimizer steps so far, read from `opt_state`.

        A step that a guard skipped is counted if it advanced the schedules. If the state has no
        count, as with `optax.sgd`, this is `step`.
        """
        updates = count_updates(self.opt_state)
        return self.step if updates is None else updates

    @property
    def calls(self) -> int:
        """The number of calls of `tx.update` so far: one for each micro-batch.

        It is read from `opt_state`. If the state does not record it, as with `optax.MultiSteps`,
        this is `step`.
        """
        calls = count_calls(self.opt_state)
        return self.step if calls is None else calls

    @classmethod
    def start(
        cls, params: Tree, optimizer: Recipe | optax.GradientTransformation, *, buffers: Tree = None
    ) -> Self:
        """Starts a run at step 0, with a `Recipe` or any optax transformation."""
        recipe, tx = recipe_and_tx(optimizer)
        return cls(params, {} if buffers is None else buffers, tx, tx.init(params), 0, recipe)

    @classmethod
    def from_nnx(
        cls,
        model: nnx.Module,
        optimizer: nnx.Optimizer[Any],
        *,
        recipe: Recipe | None = None,
        continues: "Run | None" = None,
    ) -> Self:
        """Makes a run from an NNX model and its optimizer. This is the inverse of `nnx_optimizer`.

        Every variable that the optimizer does not train becomes a buffer, including random streams.
        Arrays are shared, not copied, so use the `Run` before a step donates them.

        Args:
            model: The model.
            optimizer: Its optimizer.
            recipe: The recipe that built the transformation, if `continues` does not have it.
            continues: The earlier state of this run. Its recipe, notes and weight map are kept.
        """
        params, buffers, state = nnx_glue.snapshot(model, optimizer)
        tx = optax.with_extra_args_support(optimizer.tx)
        step = in_own_unit(int(optimizer.step[...]), state)
        return cls(params, buffers, tx, state, step, *_inherited(continues, tx, recipe))

    @classmethod
    def from_train_state(
        cls,
        state: train_state.TrainState,
        *,
        buffers: Tree = None,
        recipe: Recipe | None = None,
        continues: "Run | None" = None,
    ) -> Self:
        """Makes a run from a Linen `TrainState`. This is the inverse of `train_state`.

        Args:
            state: jaxoptim's or Flax's `TrainState`. Fields that a subclass adds are not read.
            buffers: The other collections, such as `{"batch_stats": ...}`. The default is the
                buffers of `continues`.
            recipe: The recipe that built the transformation, if `continues` does not have it.
            continues: The earlier state of this run. Its recipe, notes and weight map are kept.
        """
        if not isinstance(state, train_state.TrainState):
            raise TreeError(f"Expected a TrainState, not {type(state).__name__}. See from_nnx.")
        if buffers is None:
            buffers = {} if continues is None else continues.buffers
            if continues is not None and "batch_stats" in buffers and state.step != continues.step:
                warnings.warn(
                    f"The run keeps the batch_stats of step {continues.step}, as a TrainState has "
                    "none. Pass the current ones as buffers={'batch_stats': ...}.",
                    stacklevel=2,
                )
        tx = optax.with_extra_args_support(state.tx)
        step = in_own_unit(int(state.step), state.opt_state)
        inherited = _inherited(continues, tx, recipe)
        return cls(state.params, buffers, tx, state.opt_state, step, *inherited)

    def with_rate(self, rate: ScalarOrSchedule, *, total_steps: int | None = None) -> Self:
        """Returns this run with another learning rate. The optimizer's state is kept.

        Arrays are shared, not copied, so a step that donates them makes both runs unusable.

        Args:
            rate: A number or a schedule for the first group that is not frozen. The other groups
                keep their current ratio to it. A schedule is evaluated at the step that the run has
                reached, not from its step 0.
            total_steps: The new length of the whole run, in steps of the schedule. `learn` stops
                there. A function without a closed form is stored as a table up to this step.

        Raises:
            ConfigError: The rate is inside a plain optax transformation, all parameters are frozen,
                or the run is already past `total_steps`.
        """
        notes: list[str] = []
        stage = stage_of(self.tx)
        by_call = schedules_count_calls(stage)
        position = self.calls if by_call else self.updates
        total_steps = checked("with_rate", "total_steps", total_steps, PositiveCount | None)
        if total_steps is not None and total_steps < position:
            raise ConfigError(
                f"total_steps is {total_steps}, but the run is already at step {position}. Pass "
                "the length of the whole run, from its step 0."
            )
        new = new_rate.as_rate(rate, total_steps, notes)
        if (recipe := storable_recipe(self)) is None:
            tx = new_rate.tx_with_rate(self.tx, new, position, notes)
        else:
            recipe = new_rate.recipe_with_rate(recipe, new, position, notes)
            if total_steps is not None:
                window = 1 if by_call or recipe.accumulation is None else recipe.accumulation.every
                start = self.calls - (0 if by_call else count_pending(self.opt_state))
                recipe = new_rate.recipe_with_length(
                    recipe, start + (total_steps - position) * window
                )
            tx = self._build(recipe)
        state = forget_rate(new_rate.without_cuts(self.opt_state, notes))
        return self._changed(recipe, tx, state, notes)

    def with_optimizer(self, optimizer: Recipe | optax.GradientTransformation) -> Self:
        """Returns this run with another `Recipe` or transformation.

        Every slot whose name and shape still fit is kept. So are the counts, the position of the
        schedules, and an open accumulation window. `notes` lists what was reset or dropped. A
        recipe without `cuts` inherits them from the run's recipe, so that stacked layers are still
        treated as separate parameters.

        With a `jaxoptim.shard_state`, the run moves to that mesh and its state is sharded. A recipe
        inherits the run's `shard_state`.

        Arrays are shared, not copied, so a step that donates them makes both runs unusable.
        """
        recipe: Recipe | None
        if isinstance(optimizer, Recipe):
            cuts = optimizer.cuts or (self.recipe.cuts if self.recipe else ())
            recipe = dataclasses.replace(optimizer, cuts=cuts) if cuts else optimizer
            tx = self._build(recipe)
        else:
            recipe, tx = _recipe_of(optimizer), optax.with_extra_args_support(optimizer)
        notes: list[str] = []
        if recipe is None and self.recipe is not None:
            notes.append("The new transformation has no recipe, so restore will need it as tx=.")
        params, buffers = moved_to_mesh(self.params, self.buffers, tx)
        run = dataclasses.replace(self, params=params, buffers=buffers)
        state = sharded_for(tx, state_for(run, tx, notes), params, state_axes_of(self.tx))
        return run._changed(recipe, tx, state, notes)

    def _build(self, recipe: Recipe) -> optax.GradientTransformationExtraArgs:
        """The recipe's transformation, packed and sharded if this run's is."""
        tx, max_size = recipe.build(), packing.packing_of(stage_of(self.tx))
        tx = tx if max_size is None else packing.packed(tx, max_size)
        axes = state_axes_of(self.tx)
        return tx if axes is None else shard_state(tx, axes.mesh, axes.names)

    def _changed(self, recipe: Recipe | None, tx: Any, state: Any, notes: list[str]) -> Self:
        for note in notes:
            if note.startswith(_WARNING):
                warnings.warn(note.removeprefix(_WARNING), MigrationWarning, stacklevel=3)
        unique = dict.fromkeys([*self.notes, *notes])
        ordered = tuple(sorted(unique, key=lambda note: not note.startswith(_WARNING)))
        return dataclasses.replace(self, tx=tx, opt_state=state, recipe=recipe, notes=ordered)

    def packed(self, max_size: int = packing.MAX_SIZE) -> Self:
        """Returns this run with `jaxoptim.packed` applied, for a model with many small leaves."""
        tx = packing.packed(self.tx, max_size)
        state = packing.pack_slots(self.opt_state, self.params, max_size)
        return dataclasses.replace(self, tx=tx, opt_state=state)

    def nnx_optimizer(self, model: nnx.Module) -> nnx.Optimizer[Any]:
        """Loads the run's weights into `model`, and returns an optimizer at the run's step.

        Arrays are shared, not copied, so a step that donates them makes this `Run` unusable.

        Raises:
            TreeError: The names or shapes of the model's variables do not match the run.
        """
        warn_if_behind(self)
        optimizer = nnx_glue.resume(model, self.params, self.buffers, self.tx, self.opt_state)
        compat.set_value(optimizer.step, self._counter(optimizer.step.dtype, nnx.state(model)))
        return optimizer

    def train_state(self, apply_fn: Callable[..., Any]) -> linen_glue.TrainState:
        """Returns a Linen `TrainState` at the run's step. `apply_gradients` accepts `active=`."""
        warn_if_behind(self)
        step = self._counter(jnp.int32, self.params)
        return linen_glue.TrainState(step, apply_fn, self.params, self.tx, self.opt_state)

    def _counter(self, dtype: Any, weights: Tree) -> Any:
        """`step` on the mesh of `weights`. Elsewhere, it would make jit compile a second time."""
        return replicated(jnp.asarray(self.step, dtype), mesh_of(shardings_of(weights)))


def warn_if_behind(run: Run, stacklevel: int = 3) -> None:
    """Warns if the optimizer has made more updates than `run.step` says."""
    counts = jax.tree.leaves([node.count for node in find_states(run.opt_state, RuleState)])
    known = (c for c in counts if isinstance(c, jax.Array) and not isinstance(c, jax.core.Tracer))
    made = max(
        (np.asarray(c.addressable_data(0)).max() for c in known if not c.is_deleted()), default=0
    )
    if made > run.step:
        warnings.warn(
            f"run.step is {run.step}, but its optimizer has made {made} updates. Bring it up to "
            "date with dataclasses.replace(run, step=...).",
            stacklevel=stacklevel,
        )


def storable_recipe(run: Run, stacklevel: int = 3) -> Recipe | None:
    """The run's recipe, if it builds the run's transformation. Warns if the two differ."""
    if run.recipe is None:
        return None
    built = built_from(run.tx)
    if built is not None and trains_alike(built.recipe, run.recipe):
        return run.recipe if built.is_whole else None
    warnings.warn(
        "run.tx was not built from run.recipe. The run trains with run.tx, so the recipe is left "
        "out, and restore will need tx=. To change both, use run.with_optimizer(recipe) or "
        "run.with_rate(rate) instead of dataclasses.replace.",
        stacklevel=stacklevel,
    )
    return None


def recipe_and_tx(
    optimizer: Recipe | optax.GradientTransformation,
) -> tuple[Recipe | None, optax.GradientTransformationExtraArgs]:
    """The recipe, if `optimizer` is one, and the transformation."""
    if isinstance(optimizer, Recipe):
        return optimizer, optimizer.build()
    # A recipe cannot name a mesh, so a sharded run gives its recipe inside `shard_state`.
    recipe = _recipe_of(optimizer) if state_axes_of(optimizer) else None
    return recipe, optax.with_extra_args_support(optimizer)


def _recipe_of(tx: optax.GradientTransformation) -> Recipe | None:
    """The recipe that built `tx`, if it describes all of `tx`."""
    built = built_from(tx)
    return built.recipe if built is not None and built.is_whole else None


def _inherited(
    earlier: Run | None, tx: optax.GradientTransformation, recipe: Recipe | None
) -> tuple[Recipe | None, tuple[str, ...], Mapping[str, tuple[str, str]], Parts]:
    """The recipe, notes, origins and parts. The old recipe is kept only if `tx` is unchanged."""
    if earlier is None:
        return recipe, (), {}, {}
    if recipe is None and tx == earlier.tx:
        recipe = earlier.recipe
    return recipe, earlier.notes, earlier.origins, earlier.parts
