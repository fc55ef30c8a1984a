"""One of every schedule, wrapper and dialect, to compile for each device."""

import inspect

import jax
import optax

import jaxoptim
from jaxoptim import schedules
from jaxoptim.core.registry import SCHEDULES
from tests.cases import SCHEDULERS, our_schedule

COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("

WRAPPERS = {
    "guard": lambda tx: jaxoptim.guard(tx, 1.0, clip_value=1.0, loss_scale="dynamic"),
    "accumulate": lambda tx: jaxoptim.accumulate(tx, 2),
    "lookahead": lambda tx: jaxoptim.lookahead(tx, k=2),
    "master_weights": jaxoptim.master_weights,
    "compact": jaxoptim.compact,
    "compact_int8": lambda tx: jaxoptim.compact(tx, "int8"),
    "packed": jaxoptim.packed,
    "reduce_on_plateau": jaxoptim.reduce_on_plateau,
    "greedy": jaxoptim.Greedy(smooth=True).wrap,
    "average_weights": lambda tx: jaxoptim.average_weights(tx, 0.99, warmup_power=0.75),
    "towers": lambda tx: jaxoptim.towers({"*b": jaxoptim.frozen()}, tx),
    "clip_grad_norm": lambda tx: optax.chain(jaxoptim.clip_grad_norm(1.0), tx),
    "clip_grad_value": lambda tx: optax.chain(jaxoptim.clip_grad_value(1.0), tx),
    "transform": lambda tx: optax.chain(tx, schedules.linear(1.0).transform()),
}


def model_shapes(dtype):
    shapes = {"model.click.a": (256, 128), "model.b": (128, 384)}
    shapes |= {"model.c": (128, 128), "model.d": (128, 128)}  # These two can be packed.
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def required_arguments(entry):
    part = jaxoptim.schedule(
        "StepLR", "cerebras", initial_learning_rate=0.1, step_size=5, gamma=0.5
    )
    values = {
        **dict.fromkeys(("total_iters", "T_max", "T_0", "step_size", "frame"), 100),
        **dict.fromkeys(("total_steps", "final_num_steps", "num_training_steps"), 1000),
        **dict.fromkeys(("learning_rates", "vals", "learning_rate_values"), (0.1, 0.01)),
        **dict.fromkeys(("milestones", "learning_rate_boundaries"), (10,)),
        **dict(num_ramp_steps=10, step_exponent=2, scheduler=part, schedulers=[part, part]),
        **dict(t_initial=1000, decay_t=(10,) if entry.name.startswith("MultiStep") else 100),
    }
    required = [key for key in entry.spelling if entry.default(key) is inspect.Parameter.empty]
    required += [key for key in entry.spelling if key == "num_training_steps"]
    return {key: values.get(key, 0.5) for key in required}


SCHEDULE_CASES = {
    **{f"torch.{case[0]}.{index}": our_schedule(case) for index, case in enumerate(SCHEDULERS)},
    **{
        f"{e.source}.{e.name}": e.build(required_arguments(e))
        for e in SCHEDULES
        if e.source != "torch"
    },
    "table": schedules.per_epoch(schedules.tabulate(float, 1000), 7),
}

_RAMP = {"linear_ramp_to_constant": {"learning_rate": 1e-3, "num_ramp_steps": 100}}
_CONFIGS = {
    "recap": {
        "adam": {},
        "multi_task_learning_rates": {
            "tower_learning_rates": {"click": _RAMP},
            "backbone_learning_rate": _RAMP,
        },
    },
    "cerebras": {
        "optimizer_type": "AdamW",
        "weight_decay": 0.1,
        "max_gradient_norm": 1.0,
        "loss_scaling_factor": "dynamic",
        "learning_rate": [
            {
                "scheduler": "Linear",
                "initial_learning_rate": 0.0,
                "end_learning_rate": 0.1,
                "total_iters": 10,
            },
            {
                "scheduler": "CosineDecay",
                "initial_learning_rate": 0.1,
                "end_learning_rate": 0.0,
                "total_iters": 90,
            },
        ],
    },
    "consistency": {"optim": "adam_fp16", "epochs": 3, "num_train_ex": 1000},
    "emmental": {
        "n_steps": 1000,
        "optimizer_config": {
            "optimizer": "adamw",
            "grad_clip": 1.0,
            "gradient_accumulation_steps": 2,
        },
        "lr_scheduler_config": {
            "lr_scheduler": "one_cycle",
            "warmup_steps": 10,
            "reset_state": True,
        },
    },
    "slm_lab": {"optim_spec": {"name": "Lookahead", "optimizer": "RAdam"}, "clip_grad_val": 0.5},
    "transformers": {"max_steps": 1000, "warmup_ratio": 0.1, "weight_decay": 0.1, "fp16": True},
}
RECIPES = {source: jaxoptim.read_config(config, source) for source, config in _CONFIGS.items()}
RECIPES["timm"] = jaxoptim.read_config(
    {"opt": "clamb", "lr": 1e-3, "clip_grad": 0.01, "clip_mode": "agc", "model_ema": True},
    "timm",
    steps_per_epoch=10,
    head="model.d",
)
