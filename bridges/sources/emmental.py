"""Emmental's optimizer. Its loop starts the scheduler only after the warm-up."""

from bridges.sources.referenced import Referenced
from bridges.sources.slot_forms import Count
from bridges.sources.source import Source
from jaxoptim.core.registry import OPTIMIZERS

_BERT_ADAM = Referenced(
    OPTIMIZERS.find("BertAdam", "emmental"),
    {"exp_avg", "exp_avg_sq"},
    Count.NUMBER,
    packages=["emmental"],
)
SOURCE = Source("emmental", [_BERT_ADAM], scheduler_counts_updates=False)
