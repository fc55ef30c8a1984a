"""Random valid recipes, built from the registries."""

import inspect
import math

import jaxoptim
from jaxoptim import Group, Recipe, schedules
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES

_CHOICES = {
    "mode": ["triangular", "triangular2", "exp_range"],
    "anneal_strategy": ["cos", "linear"],
    "scale_mode": ["cycle", "iterations"],
    "milestones": [[2], [1, 4]],
    "learning_rate_boundaries": [[2]],
    "learning_rate_values": [[0.02, 0.01]],
    "learning_rates": [[0.02, 0.01]],
    "vals": [[0.02, 0.01]],
    "lr_lambda": [lambda step: 0.9**step, lambda step: 1 - step % 3 / 7],
    "total_steps": [9, 20],
    "final_num_steps": [9],
    "decay_t": [0.1, [2, 4]],
    "t_initial": [4, 9],
    "cycle_limit": [1, 3],
    "stable_fn": ["constant", "rsqrt"],
    "decay_fn": ["1-sqrt", "exp"],
    "T_mult": [1, 2],
    "layout": ["auto"],
    "line_search_fn": [None],
    "max_iter": [1],  # More need the loss function.
    "max_eval": [None],
    "history_size": [1, 3],
    "adjust_lr_fn": ["original", "match_rms_adamw"],
    "optimizer": ["RAdam", "Adam", "GlobalAdam"],
    "schedule": ["warmup_linear", "warmup_cosine", "warmup_constant", "none"],
    "mask": ["*.w", ["!b.*"], {"a": True, "b": {"w": False, "v": True}, "c": False}],
}
_COUNTS = ("T_", "step_size", "total_iters", "num_ramp", "warmup_steps", "frame", "step_exp", "t_t")
_UNDRAWN = (
    "noise_range_t",
    "scale_fn",
    "epochs",
    "steps_per_epoch",
    "adjust_learning_rate",
    "cycles",
)


def _value(rng, name, default, depth):
    if name in _CHOICES:
        return rng.choice(_CHOICES[name])
    if name in ("scheduler", "schedulers"):
        parts = [draw_schedule(rng, depth=depth + 1) for _ in range(2)]
        return parts[0] if name == "scheduler" else parts
    if isinstance(default, bool):
        return rng.random() < 0.5
    if isinstance(default, tuple):
        return [each and each * rng.uniform(0.9, 1) for each in default]
    if name.startswith(_COUNTS) or name in ("k", "ns_steps"):
        return rng.randint(1, 5)
    if isinstance(default, float) and default:
        return default * rng.uniform(0.5, 1)
    if name in ("lr", "weight_decay", "momentum") and depth == 0 and rng.random() < 0.5:
        return draw_schedule(rng, depth=1)
    return rng.uniform(0.01, 0.5)


def _arguments(rng, entry, depth):
    """The arguments that `entry` needs and some others, in a combination that its source takes."""
    for _ in range(100):
        defaults = {name: entry.default(name) for name in entry.spelling if name not in _UNDRAWN}
        arguments = {
            name: _value(rng, name, default, depth)
            for name, default in defaults.items()
            if default is inspect.Parameter.empty
            or name in ("max_iter", "history_size", "total_steps")
            or rng.random() < 0.5
        }
        try:
            entry.build(arguments)
        except jaxoptim.ConfigError as error:
            refusal = error
        else:
            return arguments
    raise AssertionError(f"No valid arguments for {entry.source}'s {entry.name}: {refusal}")


def draw_schedule(rng, entry=None, depth=1):
    flat = [e for e in SCHEDULES if depth < 2 or not {"scheduler", "schedulers"} & set(e.spelling)]
    entry = entry or rng.choice(flat)
    schedule = entry.build(_arguments(rng, entry, depth))
    compose = [
        lambda: schedules.scaled(schedule, 0.5),
        lambda: schedules.per_epoch(schedule, 2),
        lambda: schedules.product(schedule, schedules.exponential(1.0, 0.9)),
        lambda: schedules.tabulate(lambda step: float(schedule(step)), 12),
    ]
    return rng.choice(compose)() if rng.random() < 0.3 else schedule


def _maybe(rng, *values):
    return rng.choice(values) if rng.random() < 0.4 else None


def _plateau(rng):
    return _maybe(rng, jaxoptim.Plateau(patience=0), jaxoptim.Plateau("max", 0.5, 1, cooldown=1))


def _group(rng, name, globs, entry, rate=None):
    arguments = _arguments(rng, entry, depth=0)
    if rate or rng.random() < 0.6:
        arguments["lr"] = rate or draw_schedule(rng)
        arguments |= {"relative_step": False, "warmup_init": False} if entry.own_rate else {}
    if arguments.get("corrected_weight_decay"):  # Under a schedule it needs the peak rate.
        arguments["max_lr_snapshot"] = 0.5
    return Group(
        name,
        entry.name,
        arguments,
        globs,
        entry.source,
        _plateau(rng),
        max_norm=_maybe(rng, 0.5, math.inf),
        initial_step=_maybe(rng, 1) or 0,
        lookahead=_maybe(rng, jaxoptim.Lookahead(0.5, 2)),
    )


def draw_recipe(rng, entry=None, rate=None):
    """A recipe for the matrices a.w, b.w, b.v and c.w. Its first group has `entry` and `rate`."""
    first, second = (rng.choice(list(OPTIMIZERS)) for _ in range(2))
    groups = [_group(rng, rng.choice(["main", "a:b@c#2", "ü /"]), None, entry or first, rate)]
    if rng.random() < 0.5:
        groups.append(_group(rng, "b", ["b.*"], second))
    if rng.random() < 0.5:
        groups.append(Group("ice", None, params=["c.*", "d.*"], within=[["*.w"]], optional=True))
    windows = jaxoptim.Accumulation(2), jaxoptim.Accumulation(2, "sum", 5, "call")
    return Recipe(
        groups,
        max_norm=_maybe(rng, 1.0),
        norm_type=rng.choice([1, 2.0, math.inf]),
        clip_value=_maybe(rng, 0.3),
        loss_scale=_maybe(rng, jaxoptim.LossScale(4.0, 2)),
        skip_nonfinite=rng.random() < 0.3,
        master_weights=rng.random() < 0.3,
        accumulation=_maybe(rng, *windows),
        plateau=_plateau(rng),
        reset_on_rate_change=rng.random() < 0.2,
        total_steps=_maybe(rng, 20),
        quirks=_maybe(rng, ["It is “odd”."]) or (),
    )
