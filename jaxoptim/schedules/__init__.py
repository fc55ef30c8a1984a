"""torch's schedulers as formulas of the step, and functions that combine schedules.

They have torch's argument names. The extra argument `lr` is the learning rate that torch reads from
the optimizer. Each returns a `Schedule`: an `optax.Schedule` that works under `jit`, can be used
for any hyper-parameter, and can be stored as plain data.
"""

# These modules register their schedules.
from jaxoptim.schedules import cerebras, deepspeed, recap, slm_lab, timm, transformers, warmups  # noqa: F401
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.compose import chained, per_epoch, product, scaled, sequential
from jaxoptim.schedules.cosine import CosineAnnealing as cosine_annealing
from jaxoptim.schedules.cosine import CosineAnnealingWarmRestarts as cosine_annealing_warm_restarts
from jaxoptim.schedules.cyclic import Cyclic as cyclic
from jaxoptim.schedules.functions import lambda_lr, multiplicative
from jaxoptim.schedules.geometric import Exponential as exponential
from jaxoptim.schedules.geometric import MultiStep as multi_step
from jaxoptim.schedules.geometric import Step as step
from jaxoptim.schedules.one_cycle import OneCycle as one_cycle
from jaxoptim.schedules.ramps import Constant as constant
from jaxoptim.schedules.ramps import Linear as linear
from jaxoptim.schedules.ramps import Polynomial as polynomial
from jaxoptim.schedules.table import tabulate

__all__ = [
    "Schedule",
    "chained",
    "constant",
    "cosine_annealing",
    "cosine_annealing_warm_restarts",
    "cyclic",
    "exponential",
    "lambda_lr",
    "linear",
    "multi_step",
    "multiplicative",
    "one_cycle",
    "per_epoch",
    "polynomial",
    "product",
    "scaled",
    "sequential",
    "step",
    "tabulate",
]
