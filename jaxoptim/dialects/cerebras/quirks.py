"""The quirks of Cerebras, for `recipe.quirks` and for the table in the manual."""

from collections.abc import Mapping
from typing import Any

EARLY_EPS = (
    "Kept: Adam and AdamW add eps before the bias correction, so it acts as eps/√(1 − β₂ᵗ) would "
    "in torch."
)
NADAM = "Kept: NAdam counts the current momentum factor twice in its correction."
DAMPENED = "Kept: SGD dampens the first gradient too."
SCALED_DECAY = (
    "Kept: Adafactor scales its weight decay by the size of each parameter, as it scales the "
    "learning rate."
)
LAMB = "Kept: Lamb has no bias correction, and caps a parameter's norm at 10."
ASGD = "Kept: ASGD's first step uses the constructor's learning rate, not the scheduler's."
RPROP = "Kept: Rprop ignores schedulers. Its step sizes start at the constructor's learning rate."
ADAM_DECAYS_ALL = (
    "Kept: in the trainer form, Adam applies its L2 decay to biases and norms too. In the flat "
    "form it does not."
)
ADAM_DECOUPLED = (
    "Kept: a weight-decay scheduler gives Adam decoupled decay, as in AdamW. If Adam also has its "
    "own L2 decay, jaxoptim raises an error."
)
DECAYS_EXEMPT = "Kept: a weight-decay scheduler also decays the biases and norms that it controls."
RMS_NORM = (
    "Kept: the flat form does not count RMSNorm as a norm. If the model section names RMSNorm, "
    "its weights decay."
)
UNSCALED = (
    "Kept: adjust_learning_rate scales only a learning rate that comes from a scheduler, not a "
    "constant one."
)
MUP = (
    "Kept: muP scales the learning rates of layers that have Model Zoo's names, such as "
    "decoder.attn.dense. For other names, pass layer_types=."
)
DEFAULT_RATE = (
    "Kept: without a learning rate or a scheduler, a parameter gets the default rate of the "
    "optimizer's class, or 0.1 if the class has none."
)
SQUARE_WAVE = "Kept: CosineAnnealingWarmRestarts is a square wave after its first cycle."
NO_FUNCTION = "Kept: LambdaLR takes no function, and always gives lr²·(t/30)·0.95ᵗ."
ENDLESS = (
    "Kept: OneCycleLR continues after total_steps. A cosine rises again, and a line goes below 0."
)
FLAT_WARMUP = "Kept: InverseSquareRootDecayLR is flat during warmup_steps. It does not rise."
CYCLE = "Kept: a scheduler's cycle option changes nothing."
SCALE_MODE = "Kept: CyclicLR's scale_mode changes nothing."
UNKNOWN_MODE = "Kept: CyclicLR reads an unknown mode as exp_range."
UNKNOWN_STRATEGY = "Kept: OneCycleLR reads an unknown anneal_strategy as linear."
NESTED = (
    "Kept: a Sequential or Chained scheduler inside another one leaves its own parts at their "
    "step 0."
)
NOT_CHAINED = (
    "Kept: with main_scheduler: ChainedScheduler, the schedulers still run in sequence. Only "
    "'chained' and 'chainedlr' chain them."
)
BFLOAT16 = "Kept: bfloat16 turns loss scaling off."
SLOW_GROWTH = (
    "Kept: the loss scale doubles one step late, after steps_per_increase + 1 finite steps."
)
CBFLOAT16 = (
    "Differs: cbfloat16 needs Cerebras hardware and a dynamic loss scale. jaxoptim uses bfloat16 "
    "and does not scale the loss. It still skips a step with a non-finite gradient."
)
SKIP_ADVANCES = (
    "Differs: on Cerebras hardware, a skipped step does not advance the schedules. In jaxoptim it "
    "does."
)
NO_TOLERANCE = (
    "Differs: the release with the flat form tolerated overflows in up to 5% of steps. In "
    "jaxoptim every overflow halves the loss scale, as in Cerebras' trainer."
)

# No recipe lists these.
MANUAL_ONLY = (
    "Kept: for float32 parameters, RAdam rounds ρ in float32.",
    "Kept: the name of a norm exempts every name that contains it from decay, so a norm called 1 "
    "exempts 10.weight. This applies with params= or norms=.",
    "Fixed: the flat form crashes on an integer learning_rate and on numbers in quotes. jaxoptim "
    "reads them as numbers.",
    "Fixed: a chain of schedulers fails with adjust_learning_rate. jaxoptim scales the chain.",
    "Fixed: CosineDecayLR of length 0 gives NaN. jaxoptim gives its end value.",
    "Fixed: the old Adam does not decay a plain list of parameters. jaxoptim decays them.",
)


def of_optimizer(name: str, arguments: Mapping[str, Any], scheduled: bool) -> list[str]:
    """The quirks of an optimizer with these arguments."""
    scales_decay = arguments.get("weight_decay") and arguments.get("scale_parameter", True)
    applies = {
        EARLY_EPS: name in ("Adam", "AdamW") and arguments.get("correct_bias", True),
        NADAM: name == "NAdam",
        DAMPENED: name == "SGD" and arguments.get("momentum") and arguments.get("dampening"),
        SCALED_DECAY: name == "Adafactor" and scales_decay,
        LAMB: name == "Lamb",
        ASGD: name == "ASGD" and scheduled,
        RPROP: name == "Rprop" and scheduled,
    }
    return [quirk for quirk in applies if applies[quirk]]


def of_scheduler(name: str, arguments: Mapping[str, Any]) -> list[str]:
    """The quirks of a scheduler with these arguments. The weight-decay versions have the same."""
    stem = name.removesuffix("LR").removesuffix("WD")
    mode = arguments.get("mode", "triangular")
    applies = {
        CYCLE: arguments.get("cycle"),
        FLAT_WARMUP: stem == "InverseSquareRootDecay" and arguments.get("warmup_steps", 1) > 1,
        SQUARE_WAVE: stem == "CosineAnnealingWarmRestarts",
        NO_FUNCTION: stem == "Lambda",
        ENDLESS: stem == "OneCycle",
        UNKNOWN_MODE: mode not in ("triangular", "triangular2", "exp_range"),
        SCALE_MODE: "scale_mode" in arguments,
        UNKNOWN_STRATEGY: arguments.get("anneal_strategy", "cos") not in ("cos", "linear"),
    }
    return [quirk for quirk in applies if applies[quirk]]
