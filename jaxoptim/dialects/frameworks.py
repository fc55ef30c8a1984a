"""Detects a framework from a single key, including frameworks that jaxoptim does not support."""

from collections.abc import Mapping
from typing import Any

# Top-level keys that only this framework uses. Tools built on the Trainer are listed before it.
_UNIQUE_KEYS = {
    "axolotl": ("base_model", "sample_packing", "sequence_len"),
    "LLaMA-Factory (Hugging Face Trainer)": ("finetuning_type", "cutoff_len"),
    "Hugging Face Trainer": (
        *("lr_scheduler_type", "per_device_train_batch_size", "num_train_epochs"),
        *("model_name_or_path", "warmup_ratio", "adam_epsilon", "adam_beta1", "adam_beta2"),
        *("lr_scheduler_kwargs", "per_device_eval_batch_size"),
    ),
    "DeepSpeed": (
        *("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"),
        *("steps_per_print", "wall_clock_breakdown"),
    ),
    "timm": ("sched", "opt_eps", "opt_betas", "cooldown_epochs", "lr_base"),
    "torchtitan": ("job", "parallelism", "activation_checkpoint"),
    "Lightning CLI": ("seed_everything",),
    "MMEngine": ("optim_wrapper", "param_scheduler"),
    "sd-scripts": ("pretrained_model_name_or_path", "network_module"),
    "Hydra": ("hydra",),
}
_READ_AS = {
    "timm": "timm",
    "axolotl": "transformers",
    "LLaMA-Factory (Hugging Face Trainer)": "transformers",
    "Hugging Face Trainer": "transformers",
}
# Keys that name a class, at the top level or in a section.
_CLASS_KEYS = {"_component_": "torchtune", "class_path": "Lightning CLI", "_target_": "Hydra"}
_TRAINER_OPTIMIZERS = ("adamw_torch", "adamw_hf", "adamw_bnb", "adamw_8bit", "adamw_apex", "paged_")


def source_by_key(config: Mapping[str, Any]) -> str | None:
    """The source that reads configs of the detected framework, if jaxoptim has one."""
    other = framework_by_key(config)
    return None if other is None else _READ_AS.get(other[0])


def framework_by_key(config: Mapping[str, Any]) -> tuple[str, str] | None:
    """The framework that `config` seems to belong to, and the key that shows it."""
    for framework, keys in _UNIQUE_KEYS.items():
        for key in keys:
            if key in config:
                return framework, key
    for section in (config, *config.values()):
        for key, framework in _CLASS_KEYS.items():
            if isinstance(section, Mapping) and key in section:
                return framework, key
    optimizer = config.get("optimizer")
    if isinstance(optimizer, Mapping) and optimizer.keys() == {"type", "params"}:
        return "DeepSpeed", "optimizer.params"
    if str(config.get("optim")).startswith(_TRAINER_OPTIMIZERS):
        return "Hugging Face Trainer", "optim"
    return None
