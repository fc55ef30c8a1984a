"""From an SLM-Lab spec to a recipe."""

import dataclasses
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.errors import ConfigError, listing, suggestion
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.schema import KeyPath, error_at, parse, whole
from jaxoptim.dialects.sections import count_fact, globs_fact
from jaxoptim.dialects.slm_lab.clock import Clock, read_clock
from jaxoptim.dialects.slm_lab.nets import Net, NetSpec, optimizer_names, read_net
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe

_SOFT = ("softactorcritic", "sac", "crossq")
_NET_KEYS = NetSpec.model_fields.keys() - {"shared"}

_NORM = "Kept: clip_grad_val bounds the norm of each network's gradients, not their values."
_SKIP = "Kept: v5 skips a step whose loss is not finite. Here the gradients decide, for all nets."
_SHARED = "Kept: a shared network has the actor's spec, and the critic's has no effect."
_SAME = "Kept: under use_same_optim, the critic's own spec has no effect."


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` is a spec file, one spec, its agent, its net or an `optim_spec`."""
    if _specs(config) or _is_spec(config) or _is_agent(config) or _NET_KEYS & config.keys():
        return True
    name, known = str(config.get("name")).lower(), map(str.lower, optimizer_names())
    if name in known:
        return True
    # A misspelt name is claimed too, for its error to offer the right one. No other stack has a
    # name beside nothing but an optimizer's arguments.
    arguments = {"name", *(argument for entry in OPTIMIZERS for argument in entry.spelling)}
    return isinstance(config.get("name"), str) and config.keys() <= arguments - {"optimizer"}


def translate(
    config: Mapping[str, Any],
    *,
    spec: str | None = None,
    version: int | None = None,
    frames_per_iteration: int | None = None,
    updates_per_iteration: int | None = None,
    critic: str | Sequence[str] | None = None,
    variables: Mapping[str, Any] | None = None,
    total_steps: int | None = None,
) -> Recipe:
    """The recipe for a spec file, one spec, its agent, its net or an `optim_spec`.

    Args:
        config: The spec.
        spec: Which spec of a file that holds several.
        version: 4 or 5. A whole spec shows it, as v4 lists its agents. A part is read as v4.
        frames_per_iteration: The frames played between two training iterations, over all
            environments, where the algorithm and the environment do not tell.
        updates_per_iteration: The calls of `update` in a training iteration, likewise.
        critic: Globs for the critic's parameters, if their names lack `critic`.
        variables: Values for a template's `${name}` placeholders.
        total_steps: The calls of `update` in the run. It is only recorded.
    """
    if variables is not None:
        config = _substituted(config, parse(dict[str, Any], variables, ("variables",)))
    place = _locate(config, spec)
    if version is not None:
        version = parse(Annotated[int, whole(ge=4, le=5)], version, ("version",))
    version = version or place.version
    frames = count_fact(frames_per_iteration, "frames_per_iteration")
    updates = count_fact(updates_per_iteration, "updates_per_iteration")

    def clock() -> Clock:
        read = read_clock(version, place.agent, place.agent_at, place.env, place.env_at)
        return Clock(version, frames or read.frames, updates or read.updates, read.start)

    def net(section: NetSpec, role: str, at: KeyPath) -> Net:
        return read_net(section, role, at, version, clock)

    groups, quirks = _towers(place, net, None if critic is None else globs_fact(critic, "critic"))
    max_norm = groups[0].max_norm if len(groups) == 1 else None
    quirks += [_NORM] if any(group.max_norm for group in groups) else []
    quirks += [_SKIP] if version == 5 else []
    return Recipe(
        [dataclasses.replace(groups[0], max_norm=None)] if len(groups) == 1 else groups,
        max_norm=max_norm,
        skip_nonfinite=version == 5,
        source="slm_lab",
        total_steps=count_fact(total_steps, "total_steps"),
        quirks=list(dict.fromkeys(quirks)),
    )


@dataclasses.dataclass(frozen=True)
class _Place:
    """The parts of a spec that the config holds, each with its path."""

    net: Any
    net_at: KeyPath = ()
    agent: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    agent_at: KeyPath = ()
    env: Any = None
    env_at: KeyPath = ()
    version: int = 4


def _is_spec(node: Any) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("agent"), Mapping | list)


def _is_agent(node: Mapping[str, Any]) -> bool:
    net = node.get("net")
    return isinstance(net, Mapping) and ("algorithm" in node or bool(_NET_KEYS & net.keys()))


def _specs(config: Mapping[str, Any]) -> list[str]:
    """The names of a file's specs. v5 keeps its YAML anchors under names that start with `_`."""
    return [key for key, node in config.items() if _is_spec(node) and str(key)[:1] != "_"]


def _locate(config: Mapping[str, Any], name: str | None) -> _Place:
    at: KeyPath = ()
    names = [] if _is_spec(config) else _specs(config)
    if name is not None and name not in names:
        raise ConfigError(f"There is no spec {name!r}. {suggestion(str(name), names)}")
    if name is None and len(names) > 1:
        raise ConfigError(f"There are several specs: {listing(names, 16)}. Choose with spec=...")
    if names:
        at = (name or names[0],)
        config = config[name or names[0]]
    if _is_spec(config):
        agent, agent_at = _only(config["agent"], (*at, "agent"))
        env, env_at = _only(config.get("env") or {}, (*at, "env"))
        version = 4 if isinstance(config["agent"], list) else 5
        if "net" not in agent:
            raise error_at((*agent_at, "net"), "is missing, so there is nothing to train")
        return _Place(agent["net"], (*agent_at, "net"), agent, agent_at, env, env_at, version)
    if _is_agent(config):
        return _Place(config["net"], ("net",), config)
    return _Place({"optim_spec": config} if "name" in config else config)


def _only(section: Any, at: KeyPath) -> tuple[dict[str, Any], KeyPath]:
    """A v5 section, or the one entry of a v4 list."""
    if isinstance(section, list):
        if len(section) != 1:
            raise error_at(at, f"should list one entry, but lists {len(section)}. Keep one")
        section, at = section[0], (*at, 0)
    return parse(dict[str, Any], section, at), at


def _net_spec(section: Any, at: KeyPath) -> NetSpec:
    spec = parse(NetSpec, section, at)
    spec.refuse_misspellings(at)
    if "optimizer" in (spec.model_extra or {}) and not _NET_KEYS & spec.model_fields_set:
        raise error_at((*at, "optimizer"), "is an unknown key. Did you mean 'optim_spec'?")
    return spec


def _towers(
    place: _Place, net: Callable[[NetSpec, str, KeyPath], Net], critic: tuple[str, ...] | None
) -> tuple[list[Group], list[str]]:
    """A group for each network that has an optimizer of its own in SLM-Lab."""
    spec, at = _net_spec(place.net, place.net_at), place.net_at
    for key in sorted(_NET_KEYS & place.agent.keys()):
        raise error_at((*place.agent_at, key), "has no effect here. Move it into net")
    actor = net(spec, "actor", at)
    algorithm = place.agent.get("algorithm")
    if isinstance(algorithm, Mapping) and str(algorithm.get("name")).lower() in _SOFT:
        other = actor
        if place.agent.get("critic_net"):
            at = (*place.agent_at, "critic_net")
            other = net(_net_spec(place.agent["critic_net"], at), "critic", at)
        # Critics with settings of their own must be found, or they would train with the actor's.
        alike = dataclasses.replace(other.group, name=actor.group.name) == actor.group
        twins = [_placed(other.group, q, (f"*{q}*",), alike) for q in ("q1", "q2")]
        if critic is not None:
            twins = [_placed(other.group, f"q{i}", (g,), False) for i, g in enumerate(critic, 1)]
        temperature = _placed(actor.group, "alpha", ("*log_alpha*",), True)
        unclipped = dataclasses.replace(temperature, max_norm=None)
        return [actor.group, *twins, unclipped], [*actor.quirks, *other.quirks]

    own = spec.sets_for("critic")
    if spec.shared or (spec.shared is None and not own and critic is None):
        return [_placed(actor.group, "net", None, False)], actor.quirks + [_SHARED] * own
    other = actor if spec.use_same_optim else net(spec, "critic", at)
    # A critic with settings of its own must be found, or it would train with the actor's.
    optional = critic is None and (spec.use_same_optim or not own)
    groups = [actor.group, _placed(other.group, "critic", critic or ("*[cC]ritic*",), optional)]
    return groups, actor.quirks + other.quirks + [_SAME] * (own and spec.use_same_optim)


def _placed(group: Group, name: str, params: tuple[str, ...] | None, optional: bool) -> Group:
    return dataclasses.replace(group, name=name, params=params, optional=optional)


def _substituted(node: Any, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: _substituted(value, variables) for key, value in node.items()}
    if isinstance(node, list):
        return [_substituted(value, variables) for value in node]
    return string.Template(node).safe_substitute(variables) if isinstance(node, str) else node
