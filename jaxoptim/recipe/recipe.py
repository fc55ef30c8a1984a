"""The optimizers, schedules and wrappers of a run, as plain data."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NoReturn

import optax
from pydantic import Field

from jaxoptim.core.data import Data, Floats, decode, encode
from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.fields import AS_TUPLE, Count, Flag
from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.core.stage import Method, Stage, Wrapper
from jaxoptim.core.storage import Storage
from jaxoptim.recipe.group import Bound, Group
from jaxoptim.recipe.loop import Loop
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip
from jaxoptim.transforms.averaging import Average
from jaxoptim.transforms.clipping import NormType
from jaxoptim.transforms.compact import compact
from jaxoptim.transforms.guard import CANNOT_HOLD, guard
from jaxoptim.transforms.loss_scale import LossScale
from jaxoptim.transforms.master_weights import master_weights
from jaxoptim.transforms.per_layer import Cut
from jaxoptim.transforms.plateau import Plateau
from jaxoptim.transforms.restarts import resetting
from jaxoptim.transforms.shard_state import without_sharding
from jaxoptim.transforms.towers import Tower, Towers, assign

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Recipe(Data, kind="recipe"):
    """Optimizers, schedules and wrappers as immutable data, which can be compared and stored.

    Attributes:
        groups: The towers. Each parameter belongs to exactly one.
        max_norm: The bound on the global norm of the gradients that are not frozen, if any.
        norm_type: The order of that norm.
        clip_value: The bound on each entry of the gradients, if any. It applies after the norm's.
        adaptive_clip: Settings for adaptive gradient clipping, which applies after those two.
        loss_scale: How the loss is scaled, if it is. Non-finite steps are then skipped.
        skip_nonfinite: Whether a step with a non-finite gradient is skipped in any case.
        hold_schedules: Whether the schedules also stop at a skipped step. See `guard`.
        master_weights: Whether half-precision parameters get float32 masters.
        compact: How `jaxoptim.compact` stores the slots, or None for float32. Half-precision
            parameters then get a remainder, and never a master.
        accumulation: How micro-batches are gathered into updates, if they are.
        average: Settings for `average_weights`, if an average of the parameters is kept.
        plateau: Settings for a `reduce_on_plateau` around all groups, which sees every call.
        reset_on_rate_change: Whether all slots are reset when the first group's rate changes.
        cuts: The leaves that hold several tensors, which the groups then see one by one. Each is
            a `per_layer` around all the rest, with the first outermost.
        unclaimed: The advice in the error for a parameter that no group claims.
        source: The framework whose config this was read from, if any.
        total_steps: The number of calls of `update` in the whole run, if it is known.
        epochs: The number of epochs in the whole run, if the config gives that.
        quirks: One sentence for each quirk of the source that affects this recipe.
        loop: What the config says about the training loop, which `learn` reads. It does not count
            when recipes are compared.
    """

    groups: Annotated[Sequence[Group], Field(min_length=1), AS_TUPLE]
    _: dataclasses.KW_ONLY
    max_norm: Bound | None = None
    norm_type: NormType = 2.0
    clip_value: Bound | None = None
    adaptive_clip: AdaptiveClip | None = None
    loss_scale: LossScale | None = None
    skip_nonfinite: Flag = False
    hold_schedules: Flag = False
    master_weights: Flag = False
    compact: Storage | None = None
    accumulation: Accumulation | None = None
    average: Average | None = None
    plateau: Plateau | None = None
    reset_on_rate_change: Flag = False
    cuts: Annotated[Sequence[Cut], AS_TUPLE] = ()
    unclaimed: str | None = None
    source: str | None = None
    total_steps: Count | None = None
    epochs: Count | None = None
    quirks: Annotated[Sequence[str], AS_TUPLE] = ()
    loop: Loop | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [group.name for group in self.groups]
        if len(set(names)) < len(names):
            raise ConfigError(f"Each group needs a name of its own, but they are {names}.")
        if len(catch_all := [g.name for g in self.groups if g.params is None]) > 1:
            raise ConfigError(f"The groups {catch_all} have no params. Only one may take the rest.")
        if self.hold_schedules and self.accumulation and self.accumulation.schedule_clock == "call":
            raise ConfigError(CANNOT_HOLD)

    def build(
        self, transforms: Mapping[str, optax.GradientTransformation] | None = None
    ) -> optax.GradientTransformationExtraArgs:
        """The transformation.

        From the outside in: cuts, plateau, accumulation, average, guard, masters, towers.
        `compact` replaces the masters.

        Args:
            transforms: Your own transformation for some groups, by name, instead of their
                optimizers.
        """
        own, names = transforms or {}, [group.name for group in self.groups]
        for name in set(own) - set(names):
            raise ConfigError(f"The recipe has no group {name!r}. {suggestion(name, names)}")
        listed = [Tower(g.name, g.claim, g.build(own.get(g.name))) for g in self.groups]
        tx = Towers(listed, self.unclaimed).as_optax()
        if self.adaptive_clip is not None:
            tx = self.adaptive_clip.wrap(tx)
        if self.compact is not None:
            tx = compact(tx, self.compact)
        elif self.master_weights:
            tx = master_weights(tx)
        skip = self.skip_nonfinite or self.loss_scale is not None
        if skip or self.max_norm is not None or self.clip_value is not None:
            tx = guard(
                tx,
                self.max_norm,
                norm_type=self.norm_type,
                clip_value=self.clip_value,
                loss_scale=self.loss_scale,
                skip_nonfinite=skip,
                hold_schedules=self.hold_schedules,
            )
        if self.average is not None:
            tx = self.average.wrap(tx)
        if self.accumulation is not None:
            tx = self.accumulation.wrap(tx)
        if self.reset_on_rate_change:
            tx = resetting(tx, self.groups[0].rate)
        if self.plateau is not None:
            tx = self.plateau.wrap(tx)
        for cut in reversed(self.cuts):
            tx = cut.wrap(tx)
        return Built(stage_of(tx), self, is_whole=not own).as_optax()

    def group_of(self, name: str) -> Group:
        """The group that the parameter called `name` belongs to."""
        claims = {group.name: group.claim for group in self.groups}
        owner = assign(claims, [name], self.unclaimed)[name]
        return next(group for group in self.groups if group.name == owner)

    def rate(self, name: str, step: Any) -> Any:
        """The learning rate of the parameter called `name` after `step` calls of `update`.

        Micro-batches count as calls. It ignores what depends on the run: cuts by a plateau,
        schedules that a skipped step stopped, and accumulation windows of another length.
        """
        return self.group_of(name).rate(self._clock(step))

    def to_json(self) -> str:
        """The recipe as JSON, under a format version."""
        return json.dumps(recipe_document(self), indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Recipe":
        """The recipe that `to_json` wrote. Nothing in `text` is run as code."""
        return parse_recipe(text)

    def _clock(self, call: Any) -> Any:
        """The step at which a call of `update` reads the schedules."""
        if self.accumulation is None or self.accumulation.schedule_clock == "call":
            return call
        return call // self.accumulation.every


@dataclasses.dataclass(frozen=True, eq=False)
class Built(Wrapper):
    """What `Recipe.build` gives. It remembers its recipe, so that a `Run` can check its own.

    Attributes:
        is_whole: Whether the recipe says all about it. It does not with `transforms=`.
    """

    inner: Stage
    recipe: Recipe
    is_whole: bool

    def init(self, params: Tree) -> Any:
        return self.inner.init(params)

    def around(
        self, method: Method, grads: Tree, state: Any, params: Tree, /, **extra: Any
    ) -> tuple[Tree, Any]:
        return method(grads, state, params, **extra)

    def with_parts(self, parts: Sequence[Stage]) -> Stage:
        return parts[0]  # The recipe does not describe other parts.


def built_from(tx: optax.GradientTransformation) -> Built | None:
    """The `Built` that `tx` is, even if packed or sharded. None if no recipe built all of it."""
    stage = without_sharding(stage_of(tx))
    return stage if isinstance(stage, Built) else None


def trains_alike(recipe: Recipe, other: Recipe) -> bool:
    """Whether two recipes differ at most in the fields that no update reads."""
    names = ("unclaimed", "source", "total_steps", "epochs", "quirks")
    return dataclasses.replace(recipe, **{name: getattr(other, name) for name in names}) == other


def recipe_document(recipe: Recipe, arrays: list[Floats] | None = None) -> dict[str, Any]:
    """What `Recipe.to_json` writes. If `arrays` is given, long tables are moved into it."""
    return {"format": _FORMAT, "recipe": encode(recipe, arrays)}


def parse_recipe(text: str | bytes, arrays: Sequence[Floats] = ()) -> Recipe:
    """The inverse of `recipe_document`, from its JSON text."""
    try:
        document = json.loads(text, parse_constant=_refuse)
        version, recipe = document["format"], document["recipe"]
        recipe = decode(recipe, arrays) if version == _FORMAT else None
    except ConfigError:
        raise
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ConfigError(f"This is not what Recipe.to_json writes: {error!r}.") from None
    if version != _FORMAT:
        raise ConfigError(
            f"This recipe has format {version!r}, but this jaxoptim reads format {_FORMAT}. "
            "Upgrade jaxoptim."
        )
    if not isinstance(recipe, Recipe):
        raise ConfigError(f"This is not what Recipe.to_json writes: it holds {recipe!r:.80}.")
    return recipe


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"strict JSON has no {constant}")
