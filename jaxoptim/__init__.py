"""torch.optim as optax transformations that compute what torch computes."""

from jaxoptim import dialects, extend, schedules
from jaxoptim.core.errors import (
    CheckpointError,
    ConfigError,
    JaxoptimError,
    MigrationError,
    MigrationWarning,
    TreeError,
)
from jaxoptim.core.gradients import has_gradient
from jaxoptim.core.optax_adapter import step
from jaxoptim.core.rows import Rows
from jaxoptim.core.state import slots_by_name
from jaxoptim.dialects.reading import read_config
from jaxoptim.dialects.schema import UnusedKeyWarning
from jaxoptim.optimizers import optimizer
from jaxoptim.optimizers.adam import sparse_adam
from jaxoptim.optimizers.asgd import asgd
from jaxoptim.optimizers.bert_adam import bert_adam
from jaxoptim.optimizers.optax_arguments import (
    adadelta,
    adafactor,
    adagrad,
    adam,
    adamax,
    adamw,
    lamb,
    lbfgs,
    lion,
    lookahead,
    muon,
    nadam,
    radam,
    reduce_on_plateau,
    rmsprop,
    rprop,
    sgd,
)
from jaxoptim.optimizers.schedulefree import evaluation_params
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.loop import TaskScheduler
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.schedules.by_name import schedule
from jaxoptim.training.checkpoint import Checkpoints, restore, restore_args, save, save_args
from jaxoptim.training.hogwild import hogwild
from jaxoptim.training.linen_glue import TrainState
from jaxoptim.training.loop import learn
from jaxoptim.training.multitask import multitask_step
from jaxoptim.training.row_embed import RowEmbed
from jaxoptim.training.row_gradients import value_and_grad
from jaxoptim.training.run import Run
from jaxoptim.training.writers import JsonLinesWriter, TensorBoardWriter
from jaxoptim.transforms.accumulation import Accumulation, accumulate
from jaxoptim.transforms.adaptive_clipping import AdaptiveClip
from jaxoptim.transforms.averaging import Average, average_weights, averaged_params
from jaxoptim.transforms.clipping import clip_grad_norm, clip_grad_value
from jaxoptim.transforms.compact import compact
from jaxoptim.transforms.frozen import frozen
from jaxoptim.transforms.greedy import Greedy
from jaxoptim.transforms.guard import guard, scale_loss
from jaxoptim.transforms.lookahead import Lookahead
from jaxoptim.transforms.loss_scale import LossScale
from jaxoptim.transforms.master_weights import master_weights
from jaxoptim.transforms.metrics import metrics
from jaxoptim.transforms.packing import packed
from jaxoptim.transforms.per_layer import Cut, per_layer
from jaxoptim.transforms.plateau import Plateau, report_metric
from jaxoptim.transforms.shard_state import shard_state
from jaxoptim.transforms.tower_table import print_towers
from jaxoptim.transforms.towers import towers

__version__ = "0.1.0"

__all__ = [
    "Accumulation",
    "AdaptiveClip",
    "Average",
    "CheckpointError",
    "Checkpoints",
    "ConfigError",
    "Cut",
    "Greedy",
    "Group",
    "JaxoptimError",
    "JsonLinesWriter",
    "Lookahead",
    "LossScale",
    "MigrationError",
    "MigrationWarning",
    "Plateau",
    "Recipe",
    "RowEmbed",
    "Rows",
    "Run",
    "TaskScheduler",
    "TensorBoardWriter",
    "TrainState",
    "TreeError",
    "UnusedKeyWarning",
    "accumulate",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "average_weights",
    "averaged_params",
    "bert_adam",
    "clip_grad_norm",
    "clip_grad_value",
    "compact",
    "dialects",
    "evaluation_params",
    "extend",
    "frozen",
    "guard",
    "has_gradient",
    "hogwild",
    "lamb",
    "lbfgs",
    "learn",
    "lion",
    "lookahead",
    "master_weights",
    "metrics",
    "multitask_step",
    "muon",
    "nadam",
    "optimizer",
    "packed",
    "per_layer",
    "print_towers",
    "radam",
    "read_config",
    "reduce_on_plateau",
    "report_metric",
    "restore",
    "restore_args",
    "rmsprop",
    "rprop",
    "save",
    "save_args",
    "scale_loss",
    "schedule",
    "schedules",
    "sgd",
    "shard_state",
    "slots_by_name",
    "sparse_adam",
    "step",
    "towers",
    "value_and_grad",
]
