"""Translates consistency's flags into a recipe."""

import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.dialects.consistency import quirks as quirk
from jaxoptim.dialects.facts import count_fact, globs_fact
from jaxoptim.dialects.globs import BERT_NO_DECAY, excluding
from jaxoptim.dialects.keywords import read_keywords
from jaxoptim.dialects.messages import error_at, warn_differs
from jaxoptim.dialects.schema import (
    Beta,
    Flag,
    Fraction,
    Integer,
    NonNegative,
    PositiveCount,
    Real,
    one_of,
    parse,
)
from jaxoptim.dialects.sections import SharedSection
from jaxoptim.recipe.group import Group
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.schedules.warmups import warmup_linear_flat
from jaxoptim.transforms.accumulation import Accumulation
from jaxoptim.transforms.loss_scale import LossScale

_TORCH_OPTIMIZERS = {
    "adagrad": "Adagrad",
    "adam": "Adam",
    "adamax": "Adamax",
    "adadelta": "Adadelta",
}
_FUSED = ("adam_fp16", "adam_fp16_shared")
_BERT = ("bert.*", "*.bert.*")
_GUESSED_BATCH = 40
_BERT_WARMUP = ("warmup", "t_total", "schedule")
_WRONG_NAMES = {"lr": "learning_rate", "optimizer": "optim", "optimizer_type": "optim"}
# The flags of train.py that few other programs have.
_OWN_FLAGS = {"warmup_perc", "acc_batch_size", "fix_bert", "bert_gpuid", "fwd_mode", "constrs"}
_OTHER_FLAGS = """
    dir train_data val_data extra_train_data extra_val_data unlabeled_data unlabeled_res
    unlabeled_triple_mode save_file word_vecs char_idx dict char_dict load_file train_res val_res
    bert_type use_char_emb word_vec_size hidden_size num_char token_l dropout percent num_label fp16
    bert_size warmup_epoch enc cls loss rnn_type param_init_type print_every seed gpuid lambd
    unlabeled_percent lambd_p lambd_t dynamic_lambd eta
"""


def _split(betas: Any) -> Any:
    parts = betas.strip("()[] ").split(",") if isinstance(betas, str) else betas
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise ValueError(f"should be two numbers such as '0.9,0.999', but is {betas!r:.80}.")
    return parts


class _Flags(SharedSection):
    optim: Annotated[str, one_of(*_TORCH_OPTIMIZERS, "adam_bert", *_FUSED)] = "adam_fp16"
    learning_rate: NonNegative = 1e-3
    clip: Real = 1.0
    adam_betas: Annotated[tuple[Beta, Beta], BeforeValidator(_split)] = (0.9, 0.999)
    weight_decay: NonNegative = 0.01
    warmup_perc: Fraction = 0.1
    epochs: PositiveCount = 30
    acc_batch_size: Integer = -1
    fix_bert: Flag = False
    use_word_vec: Flag = False
    fix_word_vecs: Flag = True
    num_train_ex: PositiveCount | None = None

    @property
    def max_norm(self) -> float | None:
        return self.clip if self.clip > 0 else None


KEYS = {*_Flags.model_fields, *_OWN_FLAGS, *_OTHER_FLAGS.split(), *_BERT_WARMUP}


def detect(config: Mapping[str, Any]) -> bool:
    """Whether `config` holds consistency's flags."""
    optim = config.get("optim")
    if _OWN_FLAGS & config.keys() or optim in ("adam_bert", *_FUSED):
        return True
    marks = [isinstance(optim, str), "learning_rate" in config and "clip" in config]
    marks.append("learning_rate" in config and "adam_betas" in config)
    # Many programs have one of these. With only one, every other key must be a known flag or a
    # misspelling of one.
    others = (str(key)[:80].lower() for key in config.keys() - KEYS - _WRONG_NAMES.keys())
    return sum(marks) > 1 or (
        any(marks) and all(difflib.get_close_matches(key, KEYS, 1, 0.86) for key in others)
    )


def translate(
    config: Mapping[str, Any],
    *,
    num_train_ex: int | None = None,
    batch_size: int | None = None,
    steps_per_epoch: int | None = None,
    total_steps: int | None = None,
    bert: str | Sequence[str] | None = None,
) -> Recipe:
    """Returns the recipe for consistency's flags. Flags for the model and the data are ignored.

    The warm-up of adam_fp16 needs one of `num_train_ex`, `total_steps` and `steps_per_epoch`.

    Args:
        config: The flags, by name.
        num_train_ex: The number of examples in an epoch. consistency estimates the number of
            updates from it.
        batch_size: The number of examples in one call of `update`. If you pass it, the optimizer
            accumulates gradients until it has seen `acc_batch_size` examples.
        steps_per_epoch: The number of calls of `update` in an epoch.
        total_steps: The number of calls of `update` in the run.
        bert: Globs for BERT's parameters, if they are not under a module named `bert`.
    """
    if config.get("optim") == "adamw_fp16":  # The nearest name, adam_fp16, is another optimizer.
        raise error_at(
            ("optim",),
            "is adamw_fp16, from a later branch that uses the AdamW of transformers. Build that "
            "optimizer with jaxoptim.optimizer, as jaxoptim does not read this branch's flags",
        )
    flags = parse(_Flags, config)
    for wrong, flag in _WRONG_NAMES.items():
        if wrong in config and flag not in flags.model_fields_set:
            raise error_at((wrong,), f"is an unknown key. Did you mean {flag!r}?")
    # With a lower threshold, max_batch_size would count as a misspelling of acc_batch_size.
    read = _BERT_WARMUP if flags.optim == "adam_bert" else ()
    flags.refuse_misspellings((), likeness=0.86, but=read)
    examples = count_fact(num_train_ex, "num_train_ex") or flags.num_train_ex
    per_epoch = count_fact(steps_per_epoch, "steps_per_epoch")
    calls = count_fact(total_steps, "total_steps") or (per_epoch and per_epoch * flags.epochs)
    batch_size = count_fact(batch_size, "batch_size")
    every = max(math.ceil(flags.acc_batch_size / batch_size), 1) if batch_size else 1
    encoder = _BERT if bert is None else globs_fact(bert, "bert")

    if flags.optim in _TORCH_OPTIMIZERS:
        recipe = _torch_optimizer(flags)
    elif flags.optim == "adam_bert":
        recipe = _bert_adam(flags, calls and math.ceil(calls / every))
    else:
        recipe = _fused(flags, _updates(flags, examples, calls and calls / every), encoder)
    groups, quirks = [*recipe.groups], [*recipe.quirks]
    if flags.fix_bert:
        groups = [_outside(group, encoder) for group in groups if group.params != encoder]
        groups.append(Group("bert", None, params=encoder, optional=True))
    if bert is not None:  # The user's own globs must match something.
        groups = [dataclasses.replace(g, optional=g.params != encoder) for g in groups]
    if flags.optim in _FUSED and examples and flags.acc_batch_size < 0 and flags.warmup_perc:
        quirks.append(quirk.GUESS)
    if flags.acc_batch_size > 0:
        quirks += [quirk.SUMMED, quirk.EARLY_WINDOW] if batch_size else [quirk.NO_WINDOW]
    if flags.use_word_vec and flags.fix_word_vecs:
        consequence = "the word vectors train, unless you keep them out of the parameters"
        quirks.append(warn_differs(("fix_word_vecs",), consequence))
    return dataclasses.replace(
        recipe,
        groups=groups,
        accumulation=Accumulation(every, "sum", calls) if every > 1 else None,
        source="consistency",
        total_steps=calls,
        epochs=flags.epochs if "epochs" in flags.model_fields_set and not calls else None,
        quirks=quirks,
    )


def _outside(group: Group, globs: tuple[str, ...]) -> Group:
    if group.params is None or excluding(globs) in group.within:
        return group
    return dataclasses.replace(group, within=[*group.within, excluding(globs)])


def _torch_optimizer(flags: _Flags) -> Recipe:
    arguments: dict[str, Any] = {"lr": flags.learning_rate}
    if flags.optim in ("adam", "adamax"):
        arguments["betas"] = flags.adam_betas
    if flags.optim == "adadelta":
        arguments["rho"] = 0.95
    quirks = [quirk.ADAM] if flags.optim == "adam" else []
    if "weight_decay" in flags.model_fields_set and flags.weight_decay:
        quirks.append(quirk.NO_DECAY)
    group = Group("all", _TORCH_OPTIMIZERS[flags.optim], arguments)
    # Measure the norm even without clipping, because consistency's step returns it.
    return Recipe([group], max_norm=flags.max_norm or math.inf, quirks=quirks)


def _bert_adam(flags: _Flags, updates: int | None) -> Recipe:
    # BertAdam's own warm-up has no flag, but a mapping can ask for it by its arguments' names.
    own = flags.model_extra or {}
    warmup = {key: own[key] for key in _BERT_WARMUP if key in own}
    if "warmup" in warmup and "t_total" not in warmup:
        if updates is None:
            raise error_at(("warmup",), "needs the run's length. Add t_total, or pass total_steps=")
        warmup["t_total"] = updates
    b1, b2 = flags.adam_betas
    arguments = {"lr": flags.learning_rate, "b1": b1, "b2": b2, "max_grad_norm": flags.clip}
    arguments = read_keywords(
        OPTIMIZERS.find("BertAdam", "pretrained_bert"), arguments | warmup, ()
    )
    group = Group("all", "BertAdam", arguments, source="pretrained_bert")
    return Recipe([group], skip_nonfinite=True, quirks=[quirk.BERT_CHECK, quirk.BERT_DECAY])


def _updates(flags: _Flags, examples: int | None, counted: float | None) -> float | None:
    """The number of updates that the warm-up assumes for the run, or None without a warm-up."""
    if not flags.warmup_perc:
        return None
    if examples is None:
        if counted is None:
            raise error_at(
                ("warmup_perc",),
                "is a fraction of the run's length, which only the run knows. Pass num_train_ex=, "
                "steps_per_epoch= or total_steps=",
            )
        return counted
    if flags.acc_batch_size == 0:
        raise error_at(("acc_batch_size",), "should be above 0, or -1 for none, but is 0")
    window = _GUESSED_BATCH if flags.acc_batch_size < 0 else flags.acc_batch_size
    return examples / window * flags.epochs


def _fused(flags: _Flags, updates: float | None, encoder: tuple[str, ...]) -> Recipe:
    rate: Any = flags.learning_rate
    quirks = [quirk.BETAS] if flags.adam_betas != (0.9, 0.999) else []
    if updates is not None:
        rate = warmup_linear_flat(rate, updates, flags.warmup_perc)
        quirks += [quirk.BY_ONE, quirk.FIRST_RATE]

    def group(name: str, decay: float, params: Any = None, *within: Any) -> Group:
        arguments = {"lr": rate, "bias_correction": False, "weight_decay": decay}
        options: dict[str, Any] = {"within": within, "optional": True, "max_norm": flags.max_norm}
        return Group(name, "FusedAdam", arguments, params, "apex", **options)

    groups = [group("decay", flags.weight_decay), group("no_decay", 0.0, BERT_NO_DECAY)]
    if flags.optim == "adam_fp16_shared":
        groups = [
            *(_outside(group, encoder) for group in groups),
            group("bert_decay", flags.weight_decay, encoder, excluding(BERT_NO_DECAY)),
            group("bert_no_decay", 0.0, encoder, BERT_NO_DECAY),
        ]
        quirks.append(quirk.SHARED)
    scale = LossScale(2.0**16, growth_interval=1000, min_scale=1.0)
    return Recipe(groups, loss_scale=scale, master_weights=True, quirks=quirks)
