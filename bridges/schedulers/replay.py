"""Steps a copy of a scheduler to find its future values. The original is not changed."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from bridges.description.notes import Question
from bridges.schedulers.members import groups_driven, groups_known, label, members

PASS_RATE = "Instead of the scheduler, pass {rate} with a function of the update's number."
PASS_LENGTH = (
    "Pass {total_steps}, the number of updates in the whole run, so that its values can be "
    "stored in a table."
)

History = list[list[dict[str, Any]]]


class DummyOptimizer(torch.optim.Optimizer):
    """Holds copies of some groups' settings for a scheduler to change. It trains nothing."""

    def __init__(self, groups: Iterable[Mapping[str, Any]]) -> None:
        groups = list(groups)
        # A tensor that is the rate of several groups stays one tensor.
        own = {id(value): _own_copy(value) for group in groups for value in group.values()}
        self.param_groups = [
            {"params": []} | {key: own[id(value)] for key, value in group.items()}
            for group in groups
        ]
        self.defaults = {k: v for k, v in self.param_groups[0].items() if k != "params"}
        self.state = {}  # type: ignore[assignment]

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """Does nothing."""


def _own_copy(value: Any) -> Any:
    return value.detach().clone() if torch.is_tensor(value) else copy.copy(value)


def dummy_for(optimizer: Any) -> Any:
    """Returns a dummy with a live optimizer's groups and the attributes that schedulers read."""
    dummy = DummyOptimizer(optimizer.param_groups)
    dummy.defaults = dict(getattr(optimizer, "defaults", dummy.defaults))
    others = {key: value for key, value in vars(optimizer).items() if not hasattr(dummy, key)}
    vars(dummy).update(others)
    return dummy


def copies_on(optimizer: Any, schedulers: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
    """Returns copies of the schedulers, bound to `optimizer`.

    Objects in `shared` are not copied.
    """
    memo = {id(item): item for item in shared}
    for old in (each.optimizer for each in members(*schedulers)):
        memo |= {id(old): optimizer, id(old.param_groups): optimizer.param_groups}
        memo |= dict(zip(map(id, old.param_groups), optimizer.param_groups, strict=False))
    return copy.deepcopy(list(schedulers), memo)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hides torch's warning that a scheduler steps while its optimizer does not."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def first_groups(optimizer: Any, count: int | None) -> Iterator[None]:
    """Hides the groups after the first `count`. None hides nothing."""
    groups = optimizer.param_groups
    hidden = [] if count is None else groups[count:]
    del groups[len(groups) - len(hidden) :]
    try:
        yield
    finally:
        groups += hidden


def step(scheduler: Any) -> None:
    """Steps a scheduler, but hides the groups that it cannot drive.

    Older releases of torch skip such groups, and newer ones raise.
    """
    with first_groups(scheduler.optimizer, groups_driven(scheduler)):
        scheduler.step()


def replay(
    optimizer: Any,
    schedulers: Sequence[Any],
    steps: int,
    read: Callable[[dict[str, Any]], dict[str, Any]],
    shared: Sequence[Any] = (),
) -> History:
    """Returns `read(group)` for each group, now and after each of `steps` scheduler steps.

    `shared` lists objects, such as the model, that must not be copied with a scheduler.
    """
    dummy = dummy_for(optimizer)
    for rate in filter(torch.is_tensor, (group.get("lr") for group in dummy.param_groups)):
        rate.data = rate.cpu().double()  # float32 would drift.
    history = [[read(group)] for group in dummy.param_groups]
    try:
        copies = copies_on(dummy, schedulers, shared)
        with quietly():
            for _ in range(steps):
                for scheduler in copies:
                    step(scheduler)
                for values, group in zip(history, dummy.param_groups, strict=True):
                    values.append(read(group))
    except Exception as error:
        raise ReplayError(schedulers, error, history) from error
    return history


class ReplayError(Question):
    """The copy raised an exception. `history` has its values until then."""

    def __init__(self, schedulers: Sequence[Any], error: Exception, history: History) -> None:
        done, known = len(history[0]) - 1, groups_known(*schedulers)
        text = f"A copy of {label(schedulers)} raised {error!r} after {done} further steps."
        if known is not None and known < len(history):
            text += f" Group {known} was added after it was built."
        elif not done:
            text += " jaxoptim supports only a scheduler whose step() takes no arguments."
        shorter = " Or, if the run ends before then, lower {total_steps}." if done else ""
        super().__init__(text, PASS_RATE + shorter)
        self.history = history
