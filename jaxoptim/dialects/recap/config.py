"""The keys of a recap config that affect optimization."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pydantic

from jaxoptim.dialects.messages import KeyPath, located
from jaxoptim.dialects.schema import Beta, Count, Flag, NonNegative, PositiveCount
from jaxoptim.dialects.sections import NullableSection, SharedSection
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.recap import level, piecewise_constant
from jaxoptim.schedules.warmups import RampToConstant, RampToCosine

_ROW_WISE = re.compile("(exact_)?row_?wise_?adagrad", re.IGNORECASE)


class _Choice(NullableSection):
    """A section that must set exactly one of its `choices`."""

    choices: ClassVar[tuple[str, ...]]

    may_choose_none: ClassVar[bool] = False

    @property
    def chosen(self) -> str:
        return next((key for key in self.choices if key in self.model_fields_set), "")

    @pydantic.model_validator(mode="after")
    def _one_chosen(self) -> Self:
        given = [key for key in self.choices if key in self.model_fields_set]
        if len(given) > 1 or not (given or self.may_choose_none):
            has = " and ".join(given) or "none"
            raise ValueError(f"should set exactly one of {', '.join(self.choices)}, but has {has}.")
        return self


class _Piecewise(NullableSection):
    learning_rate_boundaries: list[Count]
    learning_rate_values: list[NonNegative]


class _Ramp(NullableSection):
    learning_rate: NonNegative
    num_ramp_steps: PositiveCount


class _RampAndCosine(_Ramp):
    final_learning_rate: NonNegative
    final_num_steps: PositiveCount


_KINDS: dict[str, Any] = {
    "piecewise_constant": piecewise_constant,
    "linear_ramp_to_constant": RampToConstant,
    "linear_ramp_to_cosine": RampToCosine,
}


class LearningRate(_Choice):
    choices = ("constant", *_KINDS)
    constant: NonNegative | None = None
    piecewise_constant: _Piecewise | None = None
    linear_ramp_to_constant: _Ramp | None = None
    linear_ramp_to_cosine: _RampAndCosine | None = None

    def schedule(self, at: KeyPath) -> Schedule:
        if self.constant is not None:
            return level(self.constant)
        with located(*at, self.chosen):
            return _KINDS[self.chosen](**dict(getattr(self, self.chosen)))

    def argument(self, at: KeyPath) -> float | Schedule:
        """The learning rate as an optimizer's argument: a number or a schedule."""
        return self.schedule(at) if self.constant is None else self.constant


class _RecapAdam(NullableSection):
    beta_1: Beta = 0.9
    beta_2: Beta = 0.999
    epsilon: NonNegative = 1e-7


class MultiTaskRates(NullableSection):
    tower_learning_rates: dict[str, LearningRate]
    backbone_learning_rate: LearningRate | None = None


class RecapOptimizer(_Choice):
    choices = ("multi_task_learning_rates", "single_task_learning_rate")
    adam: _RecapAdam
    multi_task_learning_rates: MultiTaskRates | None = None
    single_task_learning_rate: LearningRate | None = None


class _Adam(NullableSection):
    lr: NonNegative | None = None
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: NonNegative = 1e-7


class _Sgd(NullableSection):
    lr: NonNegative | None = None
    momentum: NonNegative = 0.0


class _Adagrad(NullableSection):
    lr: NonNegative | None = None
    eps: NonNegative = 0.0


class GenericOptimizer(_Choice):
    choices: ClassVar[tuple[str, ...]] = ("adam", "sgd", "adagrad")
    learning_rate: LearningRate | None = None
    adam: _Adam | None = None
    sgd: _Sgd | None = None
    adagrad: _Adagrad | None = None


class _RowWiseAdagrad(NullableSection):
    lr: NonNegative | None = None
    lr_decay: NonNegative = 0.0
    weight_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10


class TableOptimizer(GenericOptimizer):
    """The optimizer of embedding tables. The default is SGD."""

    choices = (*GenericOptimizer.choices, "rowwise_adagrad")
    may_choose_none = True
    rowwise_adagrad: _RowWiseAdagrad | None = None
    init_learning_rate: NonNegative | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, data: Any) -> Any:
        """TorchRec writes `RowWiseAdagrad`, and FBGEMM writes `exact_row_wise_adagrad`."""
        if not isinstance(data, Mapping):
            return data
        return {
            "rowwise_adagrad" if _ROW_WISE.fullmatch(str(key)) else key: value
            for key, value in data.items()
        }

    @property
    def has_rate(self) -> bool:
        return bool(self.learning_rate or self.chosen)


class _Table(SharedSection):
    name: str
    optimizer: TableOptimizer | None = None
    data_type: Any = None


class Embeddings(SharedSection):
    tables: tuple[_Table, ...] = ()


class LargeEmbeddings(Embeddings):
    optimizer: TableOptimizer | None = None


class Model(SharedSection):
    large_embeddings: LargeEmbeddings | None = None


class TwhinModel(SharedSection):
    translation_optimizer: GenericOptimizer
    embeddings: Embeddings = Embeddings()


class Training(SharedSection):
    num_train_steps: PositiveCount | None = None
    gradient_accumulation: PositiveCount | None = None


class _Runtime(SharedSection):
    enable_amp: Flag = False


class File(SharedSection):
    training: Training = Training()
    runtime: _Runtime = _Runtime()
