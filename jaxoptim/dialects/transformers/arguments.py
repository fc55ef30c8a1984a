"""The keys that decide the optimization, under the Trainer's names and with its defaults."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BeforeValidator

from jaxoptim.dialects.frameworks import framework_by_key
from jaxoptim.dialects.messages import error_at, warn_unused
from jaxoptim.dialects.schema import (
    Beta,
    Flag,
    Fraction,
    Integer,
    NonNegative,
    Positive,
    PositiveCount,
    parse,
    real,
    unquoted,
)
from jaxoptim.dialects.sections import SharedSection

_TRL_KEYS = {"beta", "loss_type", "max_prompt_length", "max_completion_length", "num_generations"}
_TRL_KEYS |= {"packing", "dataset_text_field", "dataset_mixture", "dataset_num_proc"}


def _from_json(value: Any) -> Any:
    try:
        return unquoted(json.loads(value) if isinstance(value, str) else value)
    except (ValueError, RecursionError):
        raise ValueError("should be a mapping, or one written as JSON") from None


def _from_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return unquoted(value)
    pairs = [pair.split("=") for pair in value.replace(" ", "").split(",") if pair]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("should have the form key=value,key=value")
    return unquoted(dict(pairs))


_Name = Annotated[str, AfterValidator(lambda name: name.strip().lower())]
# axolotl also has "auto", which is on wherever the device can do it, and "full".
_Half = Annotated[Flag, BeforeValidator(lambda value: value in ("auto", "full") or value)]


class Arguments(SharedSection):
    """`TrainingArguments`. `warmup_ratio` and `adafactor` are from version 4."""

    SPELLING: ClassVar[Mapping[str, str]] = {}
    """A tool's own key for each of the Trainer's that it renames."""

    optim: _Name = "adamw_torch"
    optim_args: Annotated[dict[str, Any], BeforeValidator(_from_pairs)] = {}  # noqa: RUF012
    adafactor: Flag = False
    learning_rate: NonNegative = 5e-5
    adam_beta1: Beta = 0.9
    adam_beta2: Beta = 0.999
    adam_epsilon: NonNegative = 1e-8
    weight_decay: NonNegative = 0.0
    lr_scheduler_type: _Name = "linear"
    lr_scheduler_kwargs: Annotated[dict[str, Any], BeforeValidator(_from_json)] = {}  # noqa: RUF012
    warmup_steps: NonNegative | None = None
    warmup_ratio: Fraction | None = None
    max_steps: Integer = -1
    num_train_epochs: NonNegative = 3.0
    gradient_accumulation_steps: PositiveCount = 1
    max_grad_norm: Annotated[float, real(allow_inf=True)] = 1.0
    fp16: Flag = False
    bf16: _Half = False

    def at(self, key: str) -> tuple[str]:
        """The path of one of the Trainer's keys in this config."""
        return (self.SPELLING.get(key, key),)


class _AxolotlsOwn(SharedSection):
    optimizer: _Name = "adamw_torch"
    lr_scheduler: _Name = "cosine"
    num_epochs: Positive = 1.0
    batch_size: PositiveCount | None = None
    micro_batch_size: PositiveCount = 1


class AxolotlArguments(Arguments):
    """axolotl's config, as it hands it to the Trainer."""

    SPELLING: ClassVar[Mapping[str, str]] = {
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "num_train_epochs": "num_epochs",
    }

    learning_rate: NonNegative
    cosine_min_lr_ratio: Fraction | None = None


KEYS = {*Arguments.model_fields, "output_dir", "seed", "report_to", "run_name", "do_train"}
KEYS |= {"do_eval", "logging_steps", "eval_strategy", "eval_steps", "save_strategy", "save_steps"}
KEYS |= {"evaluation_strategy", "save_total_limit", "logging_dir", "logging_strategy", "tf32"}
KEYS |= {"gradient_checkpointing", "dataloader_num_workers", "remove_unused_columns", "push_to_hub"}
KEYS |= {"load_best_model_at_end", "metric_for_best_model", "overwrite_output_dir", "deepspeed"}


def read_arguments(config: Mapping[str, Any]) -> Arguments:
    """The checked arguments of a config of the Trainer, or of a tool that is built on it."""
    stack, _ = framework_by_key(config) or (None, None)
    # TrainingArguments that axolotl has saved have some of its keys, but the Trainer's spelling.
    if stack == "axolotl" and not config.keys() >= AxolotlArguments.SPELLING.keys():
        return _from_axolotl(config)
    if "learning_rate" not in config and (marks := sorted(config.keys() & _TRL_KEYS)):
        complaint = f"is missing, and each of TRL's trainers has its own default ({marks[0]} is "
        raise error_at(("learning_rate",), f"{complaint}one of TRL's keys). Add it")
    # For the Trainer a null is no bound, where other nulls are the default.
    is_off = config.get("max_grad_norm", 1) is None
    return parse(Arguments, {**config, "max_grad_norm": 0} if is_off else config)


def _from_axolotl(config: Mapping[str, Any]) -> Arguments:
    own, spelling = parse(_AxolotlsOwn, config), AxolotlArguments.SPELLING
    rest = {key: config[key] for key in config if key not in _AxolotlsOwn.model_fields}
    for key in sorted(rest.keys() & spelling.keys()):
        warn_unused((key,), [spelling[key]])
    rest |= {ours: getattr(own, theirs) for ours, theirs in spelling.items()}
    if rest.get("gradient_accumulation_steps") is None and own.batch_size:
        rest["gradient_accumulation_steps"] = own.batch_size // own.micro_batch_size
    return parse(AxolotlArguments, rest)
