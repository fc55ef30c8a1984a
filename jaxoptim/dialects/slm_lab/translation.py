"""From an SLM-Lab spec to a recipe."""

import contextlib
import dataclasses
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.errors import ConfigError, listing, suggestion
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.passed_over import warn_passed_over
from jaxoptim.dialects.schema import (
    KeyPath,
    NonNegative,
    PositiveCount,
    error_at,
    parse,
    warn_differs,
    whole,
)
from jaxoptim.dialects.sections import SharedSection, count_fact, globs_fact
from jaxoptim.dialects.slm_lab import quirks as quirk
from jaxoptim.dialects.slm_lab.clock import SOFT_ACTOR_CRITICS, Clock, read_clock
from jaxoptim.dialects.slm_lab.nets import Net, NetSpec, optimizer_names, read_net
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe

_NET_KEYS = NetSpec.model_fields.keys() - {"shared"}
KEYS = {
    *NetSpec.model_fields,
    *("agent", "env", "body", "meta", "search", "name", "algorithm", "memory", "net", "critic_net"),
    *("type", "hid_layers", "hid_layers_activation", "init_fn", "loss_spec", "gpu"),
    *("update_type", "update_frequency", "polyak_coef"),
}
_ALPHA = ("*log_alpha*",)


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
            environments, where the algorithm and the environment do not show them.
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

    with _naming_variables():
        critics = None if critic is None else globs_fact(critic, "critic")
        groups, quirks = _towers(place, net, critics)
    quirks += _left_to_the_loop(place)
    max_norm = groups[0].max_norm if len(groups) == 1 else None
    quirks += [quirk.NORM] if any(group.max_norm for group in groups) else []
    quirks += [quirk.SKIP] if version == 5 else []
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
    spec: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    spec_at: KeyPath = ()


class _SoftAlgorithm(SharedSection):
    alpha_lr: NonNegative | None = None
    fixed_alpha: Any = None
    policy_delay: PositiveCount | None = None


def _is_spec(node: Any) -> bool:
    agent = node.get("agent") if isinstance(node, Mapping) else None
    if isinstance(agent, Mapping):  # Many other programs have an agent too.
        return "net" in agent or "algorithm" in agent
    return isinstance(agent, list)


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
        net_at = (*agent_at, "net")
        return _Place(agent["net"], net_at, agent, agent_at, env, env_at, version, config, at)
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
    if "optimizer" in (spec.model_extra or {}) and not _NET_KEYS & spec.model_fields_set:
        raise error_at((*at, "optimizer"), "is an unknown key. Did you mean 'optim_spec'?")
    spec.refuse_misspellings(at)
    return spec


def _towers(
    place: _Place, net: Callable[[NetSpec, str, KeyPath], Net], critic: tuple[str, ...] | None
) -> tuple[list[Group], list[str]]:
    """A group for each network that has an optimizer of its own in SLM-Lab."""
    spec, at = _net_spec(place.net, place.net_at), place.net_at
    for key in sorted(_NET_KEYS & place.agent.keys()):
        raise error_at((*place.agent_at, key), "has no effect here. Move it into net")
    actor = net(spec, "actor", at)
    if _is_soft(place.agent.get("algorithm")):
        other = actor
        if place.agent.get("critic_net"):
            at = (*place.agent_at, "critic_net")
            other = net(_net_spec(place.agent["critic_net"], at), "critic", at)
        # Critics with settings of their own must be found, or they would train with the actor's.
        alike = dataclasses.replace(other.group, name=actor.group.name) == actor.group
        twins = [_placed(other.group, q, (f"*{q}*",), alike) for q in ("q1", "q2")]
        if critic is not None:
            twins = [_placed(other.group, f"q{i}", (g,), False) for i, g in enumerate(critic, 1)]
        temperature = _temperature(place, spec, net)
        return [actor.group, *twins, temperature.group], [
            *actor.quirks,
            *other.quirks,
            *temperature.quirks,
        ]

    own = spec.sets_for("critic")
    if spec.shared or (spec.shared is None and not own and critic is None):
        ignored = [quirk.SHARED] if own else []
        return [_placed(actor.group, "net", None, False)], actor.quirks + ignored
    other = actor if spec.use_same_optim else net(spec, "critic", at)
    # A critic with settings of its own must be found, or it would train with the actor's.
    optional = critic is None and (spec.use_same_optim or not own)
    groups = [actor.group, _placed(other.group, "critic", critic or ("*[cC]ritic*",), optional)]
    ignored = [quirk.SAME] if own and spec.use_same_optim else []
    return groups, actor.quirks + other.quirks + ignored


def _temperature(place: _Place, spec: NetSpec, net: Callable[[NetSpec, str, KeyPath], Net]) -> Net:
    """The group of `log_alpha`. It has the actor's optimizer and schedule, and is not clipped."""
    at = (*place.agent_at, "algorithm")
    algorithm, quirks = parse(_SoftAlgorithm, place.agent["algorithm"], at), []
    algorithm.refuse_misspellings(at, likeness=0.87)
    if (delay := algorithm.policy_delay or 1) > 1:
        consequence = (
            f"SLM-Lab steps the actor and alpha once in {delay} updates, but here every update "
            "does. Pass None as their gradients in the others"
        )
        quirks.append(warn_differs((*at, "policy_delay"), consequence))
    if algorithm.fixed_alpha is not None:
        return Net(Group("alpha", None, params=_ALPHA, optional=True), quirks)
    if algorithm.alpha_lr is not None:
        key = spec.key_for("actor", "optim_spec")
        own = (getattr(spec, key) or {"name": "Adam"}) | {"lr": algorithm.alpha_lr}
        spec = spec.model_copy(update={key: own})
    group = _placed(net(spec, "actor", place.net_at).group, "alpha", _ALPHA, True)
    return Net(dataclasses.replace(group, max_norm=None), quirks)


def _left_to_the_loop(place: _Place) -> list[str]:
    """Warns of the keys outside the nets that change training, and returns their quirks."""
    algorithm = place.agent.get("algorithm")
    if isinstance(algorithm, Mapping) and not _is_soft(algorithm):
        warn_passed_over(algorithm, (*place.agent_at, "algorithm"))
    warn_passed_over(place.agent, place.agent_at, but=("algorithm", "net", "critic_net"))
    warn_passed_over(place.spec, place.spec_at, but=("agent", "env", "search", "meta"))
    quirks = [quirk.TARGETS] if place.net.get("update_type") else []
    meta = place.spec.get("meta")
    if isinstance(meta, Mapping) and meta.get("distributed"):
        consequence = "this is the optimizer of one worker. Run several with jaxoptim.hogwild"
        quirks.append(warn_differs((*place.spec_at, "meta", "distributed"), consequence))
    return quirks


def _is_soft(algorithm: Any) -> bool:
    name = algorithm.get("name") if isinstance(algorithm, Mapping) else None
    return str(name).strip().lower() in SOFT_ACTOR_CRITICS


@contextlib.contextmanager
def _naming_variables() -> Iterator[None]:
    """Adds the way out to an error about a template's placeholder."""
    try:
        yield
    except ConfigError as error:
        if not (found := re.search(r"\$\{(\w+)\}", str(error))):
            raise
        raise ConfigError(
            f"{error} That is a placeholder. Pass variables={{{found[1]!r}: ...}} (on the command "
            f"line, --fact 'variables={{\"{found[1]}\": ...}}')."
        ) from None


def _placed(group: Group, name: str, params: tuple[str, ...] | None, optional: bool) -> Group:
    return dataclasses.replace(group, name=name, params=params, optional=optional)


def _substituted(node: Any, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: _substituted(value, variables) for key, value in node.items()}
    if isinstance(node, list):
        return [_substituted(value, variables) for value in node]
    return string.Template(node).safe_substitute(variables) if isinstance(node, str) else node
