"""The keys that change training in the Trainer or in a tool, but have no place in a recipe."""

from jaxoptim.dialects.messages import error_at, warn_differs
from jaxoptim.dialects.schema import unquoted
from jaxoptim.dialects.transformers.arguments import Arguments

_REFUSED = {
    **dict.fromkeys(("use_galore", "use_apollo", "use_badam", "use_adam_mini"), "optimizer"),
    "use_muon": "optimizer",
    **dict.fromkeys(("cosine_constant_lr_ratio", "lr_quadratic_warmup"), "schedule"),
    **dict.fromkeys(("relora", "relora_steps", "jagged_restart_steps"), "schedule"),
}
_PART = "the recipe trains every parameter that it gets, so give it only those that were trained"
_OWN_RATES = "all parameters have the same rate. Give these their own with jaxoptim.towers"
_NOT_APPLIED = {
    "deepspeed": "DeepSpeed's config may replace the optimizer, the schedule and the clipping",
    "label_smoothing_factor": "smooth the labels in your loss",
    "neftune_noise_alpha": "add the noise to the embeddings in your model",
    "auto_find_batch_size": "the Trainer may have lowered the batch size, which adds updates",
    "pure_bf16": "the optimizer's state is float32 here, so the loss will differ a little. For a "
    "16-bit state, use dataclasses.replace(recipe, compact='bfloat16')",
    **dict.fromkeys(("early_stopping_patience", "early_stopping_steps"), "the run goes to its end"),
    **dict.fromkeys(("finetuning_type", "adapter", "use_peft", "use_llama_pro"), _PART),
    **dict.fromkeys(("unfrozen_parameters", "lisa_n_layers"), _PART),
    **dict.fromkeys(("loraplus_lr_ratio", "embedding_lr", "embedding_lr_scale"), _OWN_RATES),
    "lr_groups": _OWN_RATES,
}
_OFF: tuple[object, ...] = (None, False, "", [], {}, "full", "false", "False")
# These matter only with one of the keys above, or only to an optimizer that is refused.
_DEPENDENT = ("loraplus_lr_embedding", "optim_target_modules", "optimize_device_cache")


def check_surroundings(arguments: Arguments, quirks: list[str]) -> None:
    """Raises for a key that replaces the optimizer or the schedule, and warns of the others."""
    for key, value in (arguments.model_extra or {}).items():
        if key not in (*_REFUSED, *_NOT_APPLIED) or unquoted(value) in _OFF:
            continue
        if key in _REFUSED:
            complaint = f"replaces the {_REFUSED[key]} with one that jaxoptim does not have"
            raise error_at((key,), f"{complaint}. Remove it to read the rest")
        quirks.append(warn_differs((key,), _NOT_APPLIED[key]))
    arguments.refuse_misspellings((), 0.9, but=(*_REFUSED, *_NOT_APPLIED, *_DEPENDENT))
