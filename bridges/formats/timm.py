"""The file of timm's `CheckpointSaver`. It holds the script's arguments, but no scheduler."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.notes import Level, Note, Question
from bridges.description.runs import SavedRun, SavedWeights
from bridges.description.tensors import plain
from bridges.formats import torch_save
from bridges.formats.files import Files
from bridges.readers.placeholders import fields
from bridges.schedulers import Rebuilt
from bridges.sources import kind_of_entry
from bridges.sources.timm import RADAM_LEGACY
from bridges.sources.timm_schedulers import BUILD_IT
from jaxoptim.core.errors import ConfigError
from jaxoptim.core.globs import escape

# What timm's scheduler_kwargs takes for an absent argument, where that is not the script's default.
_ABSENT = {"epochs": 100, "decay_epochs": 30, "decay_milestones": [30, 60], "lr_cycle_decay": 0.1}
_SHORT_WINDOW = Note(
    "timm's script ends a window with each epoch, even if the window is short.",
    "Pass flush=True with the last batch of each epoch to do the same.",
    Level.ASSUMPTION,
)


def matches(files: Files) -> bool:
    return any(_is_own(document.content) for document in files.documents.values())


def _is_own(content: Any) -> bool:
    return isinstance(content, dict) and {"epoch", "arch", "version"} <= content.keys()


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    from jaxoptim.dialects.timm.loop import read_loop  # Its schemas take time to compile.

    is_one = len(files.paths) == 1
    saved = torch_save.read_documents(files.documents, weights, is_one=is_one, name="timm")
    file, content = next((f, d.content) for f, d in files.documents.items() if _is_own(d.content))
    loop, average, arguments = saved.loop, saved.average, fields(content.get("args"))
    if isinstance(name := arguments.get("opt"), str):
        saved = _with_class(saved, name.lower().rpartition("_")[2])  # It may follow "lookahead_".
        loop = saved.loop
    if loop.epoch is not None and not file.name.startswith("recovery"):
        # Version 1 saved the number of the next epoch.
        loop = dataclasses.replace(loop, epochs_done=loop.epoch + (content["version"] != 1))
    if "sched" not in arguments:
        return dataclasses.replace(saved, loop=loop)
    flags = read_loop(arguments, ("args",))
    settings = {"max_norm": None, "accumulate": flags.grad_accum_steps}
    has_scheduler = any("initial_lr" in each.groups[0] for each in saved.optimizers)
    loop = dataclasses.replace(
        loop,
        origin="the saved args",
        arguments=settings | flags.clipping(_head(saved)),
        build_scheduler=functools.partial(_scheduler, arguments) if has_scheduler else None,
    )
    if average is not None and "model_ema_decay" in arguments:
        average = dataclasses.replace(average, settings=flags.average)
    notes = [*saved.notes, *([_SHORT_WINDOW] if flags.grad_accum_steps > 1 else [])]
    return dataclasses.replace(saved, loop=loop, average=average, notes=notes)


def _with_class(saved: SavedRun, name: str) -> SavedRun:
    """`saved`, with the class that `--opt` names. Some classes save the same keys as others."""
    from jaxoptim.dialects.timm.optimizers import NAMES, named_optimizer

    # "radam" also meant timm's own class, until timm switched to torch's.
    if name.startswith("radam") and all("foreach" not in o.groups[0] for o in saved.optimizers):
        legacy = [dataclasses.replace(o, class_path=RADAM_LEGACY.name) for o in saved.optimizers]
        return dataclasses.replace(saved, optimizers=legacy)
    hint = str(kind_of_entry(named_optimizer(name)[0])) if name in NAMES else None
    return dataclasses.replace(saved, loop=dataclasses.replace(saved.loop, optimizer=hint))


def _head(saved: SavedRun) -> list[str]:
    """Globs for the last two parameters, which the script leaves out of adaptive clipping."""
    assert isinstance(saved.weights, SavedWeights)
    last = [name.rpartition(".") for name in list(saved.weights.tensors)[-2:]]
    if [own for _, _, own in last] == ["bias", "weight"]:  # A head without a bias.
        return [escape("".join(last[0])), f"{escape(last[1][0])}.*"]
    return sorted({f"{escape(module)}.*" if module else escape(own) for module, _, own in last})


def _scheduler(arguments: Mapping[str, Any], optimizer: Any, steps_per_epoch: int) -> Rebuilt:
    from jaxoptim.dialects.timm.rates import read_rates

    try:
        flags = read_rates({**_ABSENT, **arguments}, ("args",))
        rates = [
            flags.schedule(plain(g["initial_lr"]), plain(g.get("lr_scale", 1.0)), steps_per_epoch)
            for g in optimizer.param_groups
            if "initial_lr" in g
        ]
    except ConfigError as error:
        raise Question(f"The schedule cannot be rebuilt: {error}", BUILD_IT) from None
    name = f"the {flags.sched} schedule of the saved args"
    return Rebuilt(optimizer, name, not flags.sched_on_updates, rates)
