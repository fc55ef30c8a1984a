"""The parameter groups that a user makes with `optimizer_config.parameters`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoptim.core.globs import escape
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.dialects.emmental.config import WITHOUT_DECAY
from jaxoptim.dialects.emmental.settings import Settings
from jaxoptim.dialects.facts import require_fact
from jaxoptim.dialects.globs import BERT_NO_DECAY
from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import NonNegative, parse


class UserGroup(NamedTuple):
    """A group as the user gave it. `options` are its own arguments for the optimizer."""

    name: str
    params: tuple[str, ...] | None
    lr: float | None
    options: Mapping[str, Any]
    at: KeyPath
    optional: bool = False


def user_groups(settings: Settings, params: Tree) -> list[UserGroup]:
    """The groups that the config lists, or that its function makes from `params`."""
    listed, at = settings.optimizer.parameters, (*settings.optimizer_at, "parameters")
    if listed is None and settings.sections.is_bootlegs:
        return _bootleg_groups(settings)
    if listed is None:
        return [UserGroup("all", None, None, {}, settings.optimizer_at)]
    names: dict[int, str] = {}
    if callable(listed):
        model = require_fact(params, "params", at)
        model = nnx.state(model, nnx.Param) if isinstance(model, nnx.Module) else model
        # Use placeholders: a parameter is recognized by identity, and one array may appear twice.
        shapes = map_named(lambda _, x: jax.ShapeDtypeStruct(jnp.shape(x), x.dtype), model)
        names = {id(leaf): name for name, leaf in named_leaves(shapes).items()}
        listed = listed(shapes)
    groups = parse(list[dict[str, Any]], listed, at)
    if not groups:
        raise error_at(at, "should hold at least one group")
    return [_group(dict(group), index, names, (*at, index)) for index, group in enumerate(groups)]


def _bootleg_groups(settings: Settings) -> list[UserGroup]:
    """The two groups that Bootleg's code makes for every config."""
    name, at = settings.optimizer.optimizer, settings.optimizer_at
    options = {"weight_decay": 0.0} if isinstance(name, str) and name not in WITHOUT_DECAY else {}
    return [
        UserGroup("decay", None, None, {}, at),
        UserGroup("no_decay", BERT_NO_DECAY, None, options, at, optional=True),
    ]


def _group(options: dict[str, Any], index: int, names: dict[int, str], at: KeyPath) -> UserGroup:
    name = str(options.pop("name", f"group_{index}"))
    lr = parse(NonNegative | None, options.pop("lr", None), (*at, "lr"))
    if (members := options.pop("params", None)) is None:
        return UserGroup(name, None, lr, options, at)
    globs = []
    for member in jax.tree.leaves(list(members) if hasattr(members, "__next__") else members):
        if not isinstance(member, str) and id(member) not in names:
            complaint = "should hold globs, or parts of the tree that the function was given"
            raise error_at((*at, "params"), f"{complaint}, but holds {member!r:.80}")
        globs.append(member if isinstance(member, str) else escape(names[id(member)]))
    return UserGroup(name, tuple(globs), lr, options, at)
