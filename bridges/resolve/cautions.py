"""Notes on the things that the bridge cannot carry over, and that a user should know."""

from collections.abc import Iterator, Sequence

from bridges.description.notes import Level, Note, Question
from bridges.description.quantized import Dequantized
from bridges.description.runs import SavedRun, TorchRun
from bridges.description.tensors import Tensor
from bridges.resolve.groups import ResolvedOptimizer
from bridges.resolve.options import Options
from bridges.resolve.parameter_names import has_begun
from jaxoptim.core.errors import listing
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.transforms.joint_norm import reads_joint_norm
from jaxoptim.transforms.per_layer import is_elementwise

_OF_TRAINING = (
    *("names", "frozen", "scheduler", "rate", "recipe", "max_norm", "clip_value", "accumulate"),
    *("total_steps", "steps_per_epoch", "scheduler_steps_per_update", "step", "adaptive_clip"),
    "average",
)


def check_unused(options: Options) -> None:
    """Raises for an argument that has no effect on a run without an optimizer."""
    for name in _OF_TRAINING:
        if getattr(options, name) is not None and getattr(options, name) is not False:
            raise Question(
                "Only the weights are being migrated.",
                f"Leave {{{name}}} out, and give the run a recipe with run.with_optimizer.",
            )


def about_run(run: TorchRun, saved: SavedRun, options: Options) -> Iterator[Note]:
    """Yields notes on what the training loop does. Optimizers and files rarely record that."""
    loop, accumulation = saved.loop, options.accumulation
    if not saved.optimizers:
        yield Note(
            "Only the weights were migrated, so all are frozen until you call run.with_optimizer."
        )
        return
    if run.scaling is not None:
        yield Note(
            f"The loss scale is {run.scaling.scale:g}, and tx divides the gradients by it.",
            "Differentiate jaxoptim.scale_loss(loss, opt_state).",
            Level.ASSUMPTION,
        )
    if run.recipe is not None:
        is_checked = run.has_settings
        checked = (
            "agree with the saved ones" if is_checked else "are not saved, so none was checked"
        )
        text = f"The settings and schedules come from the recipe. At step {run.progress.step} they"
        yield Note(f"{text} {checked}.", level=Level.INFO if is_checked else Level.ASSUMPTION)
        accumulation = run.recipe.accumulation or accumulation
    elif options.accumulate is None and saved.kinds is None:
        text, level = "The file does not record gradient accumulation.", Level.ASSUMPTION
        if loop.step is not None and (loop.batches or 0) > loop.step[1] > 0:
            text += f" It did accumulate: {loop.batches} batches made {loop.step[1]} updates."
            level = Level.WARNING
        yield Note(text, "Each call of tx is one update, unless you pass {accumulate}.", level)
    if accumulation is not None:
        text = (
            "No gradients are carried over, so the first call starts a new window of "
            f"{accumulation.every} calls."
        )
        if accumulation.reduction == "mean":
            text += (
                " tx averages the gradients of its calls, so do not divide the loss by that number."
            )
        yield Note(text)
    limits = [group.arguments.get("max_grad_norm") or 0 for group in run.groups]
    is_known = (
        run.recipe or "max_norm" in loop.arguments or any(callable(x) or x > 0 for x in limits)
    )
    bounds = options.max_norm, options.clip_value, options.adaptive_clip
    if all(bound is None for bound in bounds) and not is_known:
        remedy = "If the torch loop clips, pass {max_norm} or {clip_value}."
        yield Note("There is no clipping.", remedy, Level.ASSUMPTION)


def about_weights(run: TorchRun, optimizers: Sequence[ResolvedOptimizer]) -> Iterator[Note]:
    """Yields a note for each kind of weight that needs one."""
    trained = {weight: slots for group in run.groups for weight, slots in group.slots.items()}
    stepped = {
        weight
        for each in optimizers
        for group, states in each.groups
        for weight, state in states.items()
        if has_begun(state) and each.kind.count(group, state) != 0 and not each.kind.needs_loss
    }
    frozen = [w for w in run.weights if optimizers and not w.is_buffer and w not in trained]
    topics = {
        ("Frozen, and left out of clipping", Level.INFO): frozen,
        ("Frozen after training began, so their slots were left behind", Level.INFO): [
            weight for weight in frozen if weight in stepped
        ],
        (
            "Never stepped in torch. In JAX, an unused parameter gets a zero gradient, so weight "
            "decay still applies. To skip it as torch does, pass "
            "active=jaxoptim.has_gradient(grads)",
            Level.ASSUMPTION,
        ): [weight for weight in trained if stepped and weight not in stepped],
        (
            "These have a padding_idx, whose row gets no gradient in torch. Set that row's "
            "gradient to zero in JAX too",
            Level.ASSUMPTION,
        ): [w for w in trained if getattr(w.uses[0].module, "padding_idx", None) is not None],
        (
            "torch keeps the state of these in half precision (float16 or bfloat16), which loses "
            "small changes. Here it is float32, so a long run drifts from torch's",
            Level.ASSUMPTION,
        ): [weight for weight, slots in trained.items() if any(map(_is_half, slots.values()))],
    }
    for (topic, level), weights in topics.items():
        if weights:
            yield Note(f"{topic}: {listing(weight.name for weight in weights)}.", level=level)
    quantized = [w.name for w in trained if Dequantized in map(type, trained[w].values())]
    if quantized and not (run.recipe and run.recipe.compact):
        yield Note(
            f"The state of {listing(quantized)} was quantized to 8 or 4 bits. It was decoded "
            "exactly, and continues unquantized in float32. So it takes more memory and drifts a "
            "little from torch's.",
            "To keep it in 8 bits, as jaxoptim.compact does, use "
            "run.with_optimizer(dataclasses.replace(run.recipe, compact='int8')).",
            Level.WARNING,
        )
    for factor in dict.fromkeys(w.factor for w in run.weights if w.factor not in (None, 1)):
        names = listing(weight.name for weight in run.weights if weight.factor == factor)
        text = f"The model multiplies these adapters' outputs by alpha / r = {factor:g}"
        yield Note(f"{text}, which no tensor holds: {names}.", level=Level.ASSUMPTION)
    if run.has_settings and len(optimizers) > 1 and sum(map(_clips_jointly, optimizers)) > 1:
        text = (
            "In torch, each optimizer clips by the norm of its own gradients. Here they share "
            "one norm"
        )
        yield Note(
            f"{text}, so the loss will differ from torch's if clipping occurs.", level=Level.WARNING
        )
    if any(each.saved.is_flat for each in optimizers) and not all(
        is_elementwise(group.entry.build(group.arguments)) for group in run.groups
    ):
        yield Note(
            "The optimizer's rule works on whole tensors. In torch, each tensor was one rank's "
            "flat shard of many parameters. Here each tensor is one parameter, so the loss will "
            "differ from torch's.",
            level=Level.WARNING,
        )
    if ties := [" = ".join(use.name for use in w.uses) for w in run.weights if len(w.uses) > 1]:
        yield Note(f"Tied, so each is stored once: {listing(ties)}.")


def _clips_jointly(optimizer: ResolvedOptimizer) -> bool:
    arguments = optimizer.kind.read_arguments(optimizer.saved.groups[0])
    return reads_joint_norm(stage_of(optimizer.kind.entry.build(arguments)))


def _is_half(slot: object) -> bool:
    return isinstance(slot, Tensor) and slot.is_inexact and slot.dtype.itemsize == 2
