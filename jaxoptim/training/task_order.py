"""One epoch of steps from several loaders, in the order of Emmental's task schedulers."""

import operator
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxoptim.core.errors import ConfigError, listing, suggestion
from jaxoptim.recipe.loop import Loop

_USE_A_LIST = "Pass a list, a loader, or a function from the epoch's number to its batches."


class ScheduledEpoch:
    """The steps of one epoch. Each is a list of batches: one, or one from each loader."""

    def __init__(self, loaders: Mapping[str, Any], loop: Loop, epoch: int) -> None:
        self._scheduler, self._seed, self._epoch = loop.task_scheduler, loop.seed, epoch
        for name in self._scheduler.n_batches.keys() - loaders.keys():
            near = suggestion(name, map(str, loaders))
            raise ConfigError(f"n_batches names the unknown loader {name!r}. {near}")
        self._loaders = {name: x for name, x in loaders.items() if _is_trained(name, x, loop)}
        if not self._loaders:
            raise ConfigError(
                f"None of the loaders ({listing(loaders) or 'none'}) is for training. Pass one, "
                "and check the config's train_split."
            )
        self._sources = {name: self._source(name) for name in self._loaders}
        self._counts = self._count()

    def __len__(self) -> int:
        counts = self._counts.values()
        return max(counts) if self._scheduler.order == "mixed" else sum(counts)

    def __iter__(self) -> Iterator[list[Any]]:
        streams = {name: self._repeated(name) for name in self._loaders}
        if self._scheduler.order == "mixed":
            return ([next(stream) for stream in streams.values()] for _ in range(len(self)))
        names = [name for name, count in self._counts.items() for _ in range(count)]
        if self._scheduler.order == "round_robin":
            # Each epoch has its own seed, so that a resumed run need not replay earlier ones.
            random.Random(f"{self._seed}/{self._epoch}").shuffle(names)
        return ([next(streams[name])] for name in names)

    def _source(self, name: str) -> Iterable[Any]:
        loader = self._loaders[name]
        if isinstance(loader, Iterator):
            raise ConfigError(f"The loader {name!r} is an iterator, which runs once. {_USE_A_LIST}")
        source = loader(self._epoch) if callable(loader) else loader
        is_batch = isinstance(source, Mapping | str) or hasattr(source, "__array__")
        if is_batch or not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise ConfigError(
                f"batches is a mapping, so it names loaders, but {name!r} is a "
                f"{type(source).__name__}. {_USE_A_LIST}"
            )
        return source

    def _count(self) -> dict[str, int]:
        """The number of batches that each loader gives in this epoch."""
        scheduler = self._scheduler
        # Emmental's loaders have an n_batches attribute.
        fixed = {name: getattr(x, "n_batches", None) for name, x in self._loaders.items()}
        fixed |= {name: count for name, count in scheduler.n_batches.items() if name in fixed}
        lengths = {name: self._length(name, fixed[name]) for name in self._loaders}
        longest = max(lengths.values())
        if scheduler.order == "mixed":
            return dict.fromkeys(lengths, longest if scheduler.fillup else min(lengths.values()))
        return {n: fixed[n] or (longest if scheduler.fillup else lengths[n]) for n in lengths}

    def _length(self, name: str, fixed: int | None) -> int:
        length = operator.length_hint(self._sources[name], -1 if fixed is None else fixed)
        if length < 0:
            raise ConfigError(
                f"The loader {name!r} has no length, which the task scheduler needs. Make it a "
                f"list, or pass task_scheduler=jaxoptim.TaskScheduler(n_batches={{{name!r}: ...}})."
            )
        return length

    def _repeated(self, name: str) -> Iterator[Any]:
        source = self._sources[name]
        while True:
            is_empty = True
            for batch in source:
                is_empty = False
                yield batch
            if is_empty:
                raise ConfigError(f"The loader {name!r} has no batches. Fill it, or leave it out.")
            source = self._source(name)


def _is_trained(name: str, loader: Any, loop: Loop) -> bool:
    split = getattr(loader, "split", None)
    if isinstance(split, str) and loop.train_splits is not None:
        return split in loop.train_splits
    return name not in loop.other_splits
