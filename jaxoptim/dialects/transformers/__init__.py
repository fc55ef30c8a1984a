"""The Hugging Face Trainer's `TrainingArguments`, and the files of the tools built on them."""

import math
from collections.abc import Mapping
from typing import Any

from jaxoptim.dialects.facts import count_fact
from jaxoptim.dialects.frameworks import source_by_key
from jaxoptim.dialects.messages import warn_differs
from jaxoptim.dialects.transformers import quirks as quirk
from jaxoptim.dialects.transformers.arguments import KEYS as KEYS
from jaxoptim.dialects.transformers.arguments import Arguments, read_arguments
from jaxoptim.dialects.transformers.groups import groups_of
from jaxoptim.dialects.transformers.rates import Length, plateau_of, rate_of
from jaxoptim.dialects.transformers.surroundings import check_surroundings
from jaxoptim.recipe.loop import Loop
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.loss_scale import LossScale

__all__ = ["translate"]


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` has a key that only the Trainer or one of those tools uses."""
    return source_by_key(config) == "transformers"


def translate(
    config: Mapping[str, Any],
    *,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    model: Any = None,
    norms: Any = None,
) -> Recipe:
    """The recipe for `TrainingArguments`, or for a config of TRL, LLaMA-Factory or axolotl.

    Args:
        config: The arguments by name.
        steps_per_epoch: The micro-batches in an epoch, on one device.
        total_steps: The micro-batches in the run. It replaces the config's number of epochs, but
            not its `max_steps`.
        model: An nnx or torch model, whose LayerNorms are exempt from decay whatever their names.
        norms: Globs for the parameters of the LayerNorms, instead of `model`.
    """
    arguments, quirks = read_arguments(config), list[str]()
    length = Length(
        arguments,
        count_fact(steps_per_epoch, "steps_per_epoch"),
        count_fact(total_steps, "total_steps"),
    )
    check_surroundings(arguments, quirks)
    groups = groups_of(arguments, length, rate_of(arguments, length, quirks), model, norms, quirks)
    is_fp16, epochs = arguments.fp16 and not arguments.bf16, arguments.num_train_epochs
    counts_epochs = arguments.max_steps <= 0 and total_steps is None and epochs == int(epochs)
    return Recipe(
        groups,
        max_norm=arguments.max_grad_norm if 0 < arguments.max_grad_norm < math.inf else None,
        loss_scale=LossScale() if is_fp16 else None,
        hold_schedules=is_fp16,
        accumulation=_accumulation(arguments, length, quirks),
        plateau=plateau_of(arguments, quirks),
        source="transformers",
        total_steps=length.calls,
        epochs=int(epochs) if counts_epochs else None,
        quirks=quirks,
        loop=Loop(compute_dtype="bfloat16" if arguments.bf16 else "float16" if is_fp16 else None),
    )


def _accumulation(arguments: Arguments, length: Length, quirks: list[str]) -> Accumulation | None:
    every, batches = arguments.gradient_accumulation_steps, length.steps_per_epoch
    if every == 1:
        return None
    quirks.append(quirk.TOKENS)
    if batches is None:
        quirks.append(quirk.EARLY_WINDOW)
    elif batches % every and (length.calls or 0) > batches:
        cause = (
            f"the Trainer ends a short window after each {batches} batches. Pass flush=True with "
            "the last batch of each epoch to do the same"
        )
        quirks.append(warn_differs(("The end of an epoch",), cause))
    return Accumulation(every, total_steps=length.calls)
