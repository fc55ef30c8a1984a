"""Translates an SLM-Lab spec into a recipe."""

import contextlib
import dataclasses
import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any

from jaxoptim.core.errors import ConfigError, listing, suggestion
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.facts import count_fact, globs_fact
from jaxoptim.dialects.messages import KeyPath, error_at, warn_differs
from jaxoptim.dialects.schema import NonNegative, PositiveCount, parse, whole
from jaxoptim.dialects.sections import SharedSection
from jaxoptim.dialects.slm_lab import quirks as quirk
from jaxoptim.dialects.slm_lab.clock import SOFT_ACTOR_CRITICS, Clock, read_clock
from jaxoptim.dialects.slm_lab.nets import Net, NetSpec, optimizer_names, read_net
from jaxoptim.dialects.unread_settings import warn_unread_settings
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
    # Accept a misspelled name too, so that the error can suggest the right one. No other source has
    # a config with only a name and an optimizer's arguments.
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
    """Returns the recipe for a spec file, one spec, its agent, its net or an `optim_spec`.

    Args:
        config: The spec.
        spec: The name of the spec to read, if the file has several.
        version: 4 or 5. It is detected from a whole spec, because v4 has a list of agents. A part
            of a spec is read as v4.
        frames_per_iteration: The number of frames between two training iterations, summed over all
            environments. Pass it if the algorithm and the environment do not determine it.
        updates_per_iteration: The number of calls of `update` in a training iteration. Pass it if
            the spec does not determine it.
        critic: Globs for the critic's parameters, if their names do not contain `critic`.
        variables: Values for the `${name}` placeholders of a template.
        total_steps: The number of calls of `update` in the run. It is only stored in the recipe.
    """
    if variables is not None:
        config = _substituted(config, parse(dict[str, Any], variables, ("variables",)))
    parts = _locate(config, spec)
    if version is not None:
        version = parse(Annotated[int, whole(ge=4, le=5)], version, ("version",))
    version = version or parts.version
    frames = count_fact(frames_per_iteration, "frames_per_iteration")
    updates = count_fact(updates_per_iteration, "updates_per_iteration")

    def clock() -> Clock:
        read = read_clock(version, parts.agent, parts.agent_at, parts.env, parts.env_at)
        return Clock(version, frames or read.frames, updates or read.updates, read.start)

    def net(section: NetSpec, role: str, at: KeyPath) -> Net:
        return read_net(section, role, at, version, clock)

    with _naming_variables():
        critics = None if critic is None else globs_fact(critic, "critic")
        groups, quirks = _towers(parts, net, critics)
    quirks += _loop_quirks(parts)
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
class _SpecParts:
    """The parts of a spec that the config contains, each with its path."""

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


def _locate(config: Mapping[str, Any], name: str | None) -> _SpecParts:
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
        return _SpecParts(agent["net"], net_at, agent, agent_at, env, env_at, version, config, at)
    if _is_agent(config):
        return _SpecParts(config["net"], ("net",), config)
    return _SpecParts({"optim_spec": config} if "name" in config else config)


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
    parts: _SpecParts, net: Callable[[NetSpec, str, KeyPath], Net], critic: tuple[str, ...] | None
) -> tuple[list[Group], list[str]]:
    """A group for each network that has its own optimizer in SLM-Lab."""
    spec, at = _net_spec(parts.net, parts.net_at), parts.net_at
    for key in sorted(_NET_KEYS & parts.agent.keys()):
        raise error_at((*parts.agent_at, key), "has no effect here. Move it into net")
    actor = net(spec, "actor", at)
    if _is_soft(parts.agent.get("algorithm")):
        other = actor
        if parts.agent.get("critic_net"):
            at = (*parts.agent_at, "critic_net")
            other = net(_net_spec(parts.agent["critic_net"], at), "critic", at)
        # The globs of critics with their own settings must match, or they would get the actor's.
        same = dataclasses.replace(other.group, name=actor.group.name) == actor.group
        twins = [_assigned(other.group, q, (f"*{q}*",), same) for q in ("q1", "q2")]
        if critic is not None:
            twins = [_assigned(other.group, f"q{i}", (g,), False) for i, g in enumerate(critic, 1)]
        temperature = _temperature(parts, spec, net)
        return [actor.group, *twins, temperature.group], [
            *actor.quirks,
            *other.quirks,
            *temperature.quirks,
        ]

    own = spec.sets_for("critic")
    if spec.shared or (spec.shared is None and not own and critic is None):
        ignored = [quirk.SHARED] if own else []
        return [_assigned(actor.group, "net", None, False)], actor.quirks + ignored
    other = actor if spec.use_same_optim else net(spec, "critic", at)
    # The glob of a critic with its own settings must match, or it would get the actor's.
    optional = critic is None and (spec.use_same_optim or not own)
    groups = [actor.group, _assigned(other.group, "critic", critic or ("*[cC]ritic*",), optional)]
    ignored = [quirk.SAME] if own and spec.use_same_optim else []
    return groups, actor.quirks + other.quirks + ignored


def _temperature(
    parts: _SpecParts, spec: NetSpec, net: Callable[[NetSpec, str, KeyPath], Net]
) -> Net:
    """The group of `log_alpha`. It has the actor's optimizer and schedule, and is not clipped."""
    at = (*parts.agent_at, "algorithm")
    algorithm, quirks = parse(_SoftAlgorithm, parts.agent["algorithm"], at), []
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
    group = _assigned(net(spec, "actor", parts.net_at).group, "alpha", _ALPHA, True)
    return Net(dataclasses.replace(group, max_norm=None), quirks)


def _loop_quirks(parts: _SpecParts) -> list[str]:
    """Warns about the keys outside the nets that change training, and returns their quirks."""
    algorithm = parts.agent.get("algorithm")
    if isinstance(algorithm, Mapping) and not _is_soft(algorithm):
        warn_unread_settings(algorithm, (*parts.agent_at, "algorithm"))
    warn_unread_settings(parts.agent, parts.agent_at, but=("algorithm", "net", "critic_net"))
    warn_unread_settings(parts.spec, parts.spec_at, but=("agent", "env", "search", "meta"))
    quirks = [quirk.TARGETS] if parts.net.get("update_type") else []
    meta = parts.spec.get("meta")
    if isinstance(meta, Mapping) and meta.get("distributed"):
        consequence = "this is the optimizer of one worker. Run several with jaxoptim.hogwild"
        quirks.append(warn_differs((*parts.spec_at, "meta", "distributed"), consequence))
    return quirks


def _is_soft(algorithm: Any) -> bool:
    name = algorithm.get("name") if isinstance(algorithm, Mapping) else None
    return str(name).strip().lower() in SOFT_ACTOR_CRITICS


@contextlib.contextmanager
def _naming_variables() -> Iterator[None]:
    """Adds a remedy to an error about a template's placeholder."""
    try:
        yield
    except ConfigError as error:
        if not (found := re.search(r"\$\{(\w+)\}", str(error))):
            raise
        raise ConfigError(
            f"{error} That is a placeholder. Pass variables={{{found[1]!r}: ...}} (on the command "
            f"line, --fact 'variables={{\"{found[1]}\": ...}}')."
        ) from None


def _assigned(group: Group, name: str, params: tuple[str, ...] | None, optional: bool) -> Group:
    return dataclasses.replace(group, name=name, params=params, optional=optional)


def _substituted(node: Any, variables: Mapping[str, Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: _substituted(value, variables) for key, value in node.items()}
    if isinstance(node, list):
        return [_substituted(value, variables) for value in node]
    return string.Template(node).safe_substitute(variables) if isinstance(node, str) else node
