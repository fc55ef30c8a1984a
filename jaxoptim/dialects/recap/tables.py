"""The optimizers of embedding tables, in recap and in TwHIN."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxoptim.core.globs import escape
from jaxoptim.dialects.facts import globs_fact
from jaxoptim.dialects.globs import excluding
from jaxoptim.dialects.messages import KeyPath, error_at, warn_differs
from jaxoptim.dialects.recap import quirks as quirk
from jaxoptim.dialects.recap.config import Embeddings, GenericOptimizer, TableOptimizer
from jaxoptim.recipe.group import Group

SHARED_GROUP = "dense_ebc"
_OPTIMIZERS = {
    "adam": ("Adam", "torch"),
    "sgd": ("SGD", "torch"),
    "adagrad": ("Adagrad", "torch"),
    "rowwise_adagrad": ("RowWiseAdagrad", "torchrec"),
}
# Its square is about the smallest float32, so it is negligible for any gradient that can be
# squared.
_NEGLIGIBLE_EPS = 1e-19


def group_for(
    name: str, config: GenericOptimizer, at: KeyPath, quirks: list[str], **options: Any
) -> Group:
    """The group that a generic optimizer config, or a table's optimizer config, describes."""
    chosen = config.chosen or "sgd"
    arguments = dict(getattr(config, chosen) or {})
    if config.learning_rate is not None:
        arguments["lr"] = config.learning_rate.argument((*at, "learning_rate"))
    if arguments.get("lr") is None:
        raise error_at((*at, chosen, "lr"), "is missing. Add it, or a learning_rate")
    if chosen == "adagrad" and arguments["eps"] == 0:
        arguments["eps"] = _NEGLIGIBLE_EPS
        quirks.append(quirk.ZERO_EPS)
    if isinstance(config, TableOptimizer) and (chosen == "adam" or arguments.get("momentum")):
        consequence = (
            "this is torch's optimizer, which also moves the rows that a batch does not look up. "
            "TorchRec's fused kernels move only the rows that it does"
        )
        quirks.append(warn_differs((*at, chosen), consequence))
    optimizer, source = _OPTIMIZERS[chosen]
    return Group(name, optimizer, arguments, source=source, **options)


def table_groups(
    section: Embeddings, at: KeyPath, towers: Mapping[str, Any], quirks: list[str]
) -> list[Group]:
    """A group for each table that has its own optimizer. `towers` may give a table's globs."""
    groups, names = [], [table.name for table in section.tables]
    for index, table in enumerate(section.tables):
        table_at = (*at, "tables", index)
        table.refuse_misspellings(table_at)
        if table.name in names[:index]:
            raise error_at(
                (*table_at, "name"), f"is {table.name!r} a second time. Rename one table"
            )
        if str(table.data_type).lower() == "fp16":
            consequence = "the table has the type of your array, where TorchRec stores float16"
            quirks.append(warn_differs((*table_at, "data_type"), consequence))
        if table.optimizer is None:
            continue
        claim: dict[str, Any]
        if table.name in towers:
            claim = {"params": globs_fact(towers[table.name], f"towers.{table.name}")}
        else:
            # The first glob must match, so that a table with another name is an error.
            longer = [n for n in names if n.endswith(f"_{table.name}")]
            own = (*_globs([table.name]), *excluding(_globs(longer)))
            claim = {"params": [f"*{escape(table.name)}.*"], "within": [own]}
        groups.append(
            group_for(table.name, table.optimizer, (*table_at, "optimizer"), quirks, **claim)
        )
    return groups


def _globs(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"{parent}{escape(name)}.*" for name in names for parent in ("", "*[._]"))
