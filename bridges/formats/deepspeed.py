"""The folder of DeepSpeed's `save_checkpoint`, at ZeRO stage 1, 2 or 3, or without ZeRO."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from bridges.description.names import bare_names
from bridges.description.notes import Note, Question
from bridges.description.runs import SavedOptimizer, SavedRun, SavedWeights, Slots
from bridges.description.tensors import Shape, Tensor, as_tensor, is_tensor, plain
from bridges.formats import torch_save
from bridges.formats.deepspeed_config import with_config
from bridges.formats.files import Files
from bridges.formats.state_dicts import read_optimizer
from bridges.formats.zero_shards import split_by_group, split_by_parameter
from bridges.readers.files import read_file
from bridges.readers.limits import AnyPath, member, reading
from bridges.readers.placeholders import enum_value, fields
from jaxoptim.core.errors import MigrationError, listing

_FILE = re.compile(r"(?:bf16_)?(?:zero_pp_rank_(\d+)_?)?mp_rank_00_(model|optim)_states\.pt")
_SPLIT_MODEL = re.compile(r".*mp_rank_(?!00)\d+_.*|(layer|expp_rank)_\d+.*_states\.pt")
_BESIDE = ("scheduler.pt", "scheduler.bin")  # Files of a scheduler that the engine does not own.


def matches(files: Files) -> bool:
    folders = [path for path in files.paths if path.is_dir()]
    # Loops other than DeepSpeed's write a file named `latest` too.
    tagged = [child for f in folders if (f / "latest").exists() for child in f.iterdir()]
    numbered = [child for folder in folders for child in folder.glob("global_step*")]
    return any(map(_is_save, [*folders, *tagged, *numbered])) or any(map(_rank_of, files.paths))


def read(files: Files, weights: str | Sequence[str] | None) -> SavedRun:
    if weights is not None:
        raise Question("A DeepSpeed checkpoint holds one model.", "Leave {weights} out.")
    folder = _save_in(files)
    names = sorted(entry.name for entry in folder.iterdir())
    if parts := [name for name in names if _SPLIT_MODEL.fullmatch(name)]:
        raise MigrationError(
            f"{listing(parts)} show tensor, pipeline or expert parallelism, which jaxoptim does "
            "not read. Only ZeRO's data parallelism is supported."
        )
    found: dict[str, dict[int, AnyPath]] = {"model": {}, "optim": {}}
    for match in filter(None, map(_FILE.fullmatch, names)):
        found[match[2]][int(match[1] or 0)] = folder / match[0]
    (first,) = _of_ranks(found["model"], 1, "model", folder)
    document = read_file(first)
    engine = fields(document.content)
    zero: Mapping[str, Any] = {}
    with reading(folder):
        if engine.get("param_shapes") is None:
            content = {key: engine[key] for key in ("module", "optimizer")}
            documents = {first: document._replace(content=content)}
            saved = torch_save.read_documents(documents, None, name="DeepSpeed")
        else:
            saved, zero = _read_zero(folder, engine, found)
        schedulers = {"lr_scheduler": fields(engine.get("lr_scheduler"))}
        if not schedulers["lr_scheduler"]:
            beside = [folder.parent / name for name in _BESIDE if (folder.parent / name).exists()]
            schedulers = {file.stem: fields(read_file(file).content) for file in beside}
        return with_config(dataclasses.replace(saved, schedulers=schedulers), engine, zero)


def _is_save(folder: AnyPath) -> bool:
    return folder.is_dir() and any(_FILE.fullmatch(entry.name) for entry in folder.iterdir())


def _rank_of(path: AnyPath) -> str | None:
    return match[1] if (match := _FILE.fullmatch(path.name)) else None


def _save_in(files: Files) -> AnyPath:
    """Finds the folder with the ranks' files: the given one, the `latest` one, or the only one."""
    top, *others = files.paths
    if others or not top.is_dir():
        raise MigrationError("DeepSpeed's files must be read together. Pass only their folder.")
    if _is_save(top):
        return top
    saves = [child for child in sorted(top.iterdir(), key=str) if _is_save(child)]
    if (top / "latest").is_file():
        with reading(top / "latest"):
            latest = member(top, (top / "latest").read_text().strip())
        if latest in saves:
            return latest
        raise MigrationError(
            f"Its file 'latest' names the save {latest.name!r}, which is missing or empty. Pass "
            f"the folder of a save. It has {listing(save.name for save in saves) or 'none'}."
        )
    if len(saves) != 1:
        names = listing(save.name for save in saves)
        raise MigrationError(f"It holds a series of checkpoints: {names}. Pass one.")
    return saves[0]


def _of_ranks(
    found: Mapping[int, AnyPath], count: int, kind: str, folder: AnyPath
) -> list[AnyPath]:
    if missing := [rank for rank in range(count) if rank not in found]:
        ranks = ", ".join(f"rank {rank}" for rank in missing)
        raise MigrationError(
            f"{folder.name} lacks the file *_{kind}_states.pt of {ranks}. Each rank writes its "
            "own part, so copy the files from all machines into this folder."
        )
    return [found[rank] for rank in range(count)]


def _read_zero(
    folder: AnyPath, engine: Mapping[str, Any], found: Mapping[str, Mapping[int, AnyPath]]
) -> tuple[SavedRun, Mapping[str, Any]]:
    """Returns the run, and the optimizer state of the first rank."""
    is_stage_3 = _rank_of(found["model"][0]) is not None
    states = {rank: _zero_state(file) for rank, file in found["optim"].items()}
    tensors = {n: as_tensor(t) for n, t in engine["module"].items() if is_tensor(t)}
    if not states and not is_stage_3:  # The weights are complete, so they can still be loaded.
        return SavedRun("DeepSpeed ZeRO", _weights(tensors, engine), []), {}
    counts = [plain(state["partition_count"]) for state in states.values()]
    count = max(n for each in counts or [engine["dp_world_size"]] for n in _as_tuple(each))
    _of_ranks(found["optim"], count, "optim", folder)
    shards = _Shards([states[rank] for rank in range(count)], engine["param_shapes"], is_stage_3)
    masters = shards.masters()
    if is_stage_3:
        # The model's tensors are empty here, and show only the dtype.
        tensors |= {name: _cast(masters[name], tensors[name]) for name in masters}
        tensors |= _frozen(_of_ranks(found["model"], count, "model", folder), engine)
    narrow = {n: masters[n] for n in masters if tensors[n].dtype != masters[n].dtype}
    optimizer = dataclasses.replace(shards.optimizer(), masters=narrow, is_flat=True)
    stage = enum_value(states[0].get("zero_stage", 1))
    text = f"Read from {folder.name} (ZeRO stage {stage}): the shards of {count} ranks."
    saved = SavedRun(f"DeepSpeed ZeRO-{stage}", _weights(tensors, engine), [optimizer])
    return dataclasses.replace(saved, notes=[Note(text)]), states[0]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _zero_state(file: AnyPath) -> Mapping[str, Any]:
    with reading(file):
        return read_file(file).content["optimizer_state_dict"]


def _cast(master: Tensor, like: Tensor) -> Tensor:
    if master.dtype == like.dtype:
        return master
    return Tensor(master.shape, like.dtype, lambda index=...: master.read(index).astype(like.dtype))


def _frozen(files: Sequence[AnyPath], engine: Mapping[str, Any]) -> dict[str, Tensor]:
    """Reads the frozen parameters. At stage 3, each rank's model file has a part of each."""
    shapes, found = engine.get("frozen_param_shapes") or {}, dict[str, Tensor]()
    ranks = [read_file(file).content["frozen_param_fragments"] for file in files] if shapes else []
    for name, shape in shapes.items():
        found |= split_by_parameter([as_tensor(rank[name]) for rank in ranks], {name: tuple(shape)})
    return found


def _weights(tensors: Mapping[str, Tensor], engine: Mapping[str, Any]) -> SavedWeights:
    ties = engine.get("shared_params") or {}
    tied = {name: tensors.get(ties.get(name, name), tensors[name]) for name in tensors}
    return SavedWeights({new: tied[name] for name, new in bare_names(tied).items()})


@dataclasses.dataclass(frozen=True)
class _Shards:
    """The optimizer's state on each rank, which has one flat vector for each entry of `shapes`.

    There is one vector for each group, unless stage 3 has split a large group into several.
    """

    ranks: Sequence[Mapping[str, Any]]
    shapes: Sequence[Mapping[str, Shape]]
    is_stage_3: bool

    def masters(self) -> dict[str, Tensor]:
        key = "fp32_flat_groups" if self.is_stage_3 else "single_partition_of_fp32_groups"
        flats = zip(*(rank[key] for rank in self.ranks), strict=True)
        return {n: t for i, pieces in enumerate(flats) for n, t in self._split(i, pieces).items()}

    def optimizer(self) -> SavedOptimizer:
        key = "optimizer_state_dict" if self.is_stage_3 else "base_optimizer_state"
        if isinstance(self.ranks[0][key], list):
            raise MigrationError(
                "It was saved with elastic_checkpoint, which leaves out the optimizer's "
                "settings. Load it in DeepSpeed, and save it again without that option."
            )
        saved = [read_optimizer(key, rank[key], {}) for rank in self.ranks]
        flats = zip(*(each.all_states for each in saved), strict=True)
        by_name = (self._slots(index, states) for index, states in enumerate(flats))
        groups = [
            {name: slots for _ in states for name, slots in next(by_name).items()}
            for states in saved[0].states
        ]
        return dataclasses.replace(
            saved[0],
            names=[list(group) for group in groups],
            states=[list(group.values()) for group in groups],
        )

    def _slots(self, index: int, states: Sequence[Slots]) -> dict[str, Slots]:
        """Splits the ranks' state for one flat vector into the slots of each parameter."""
        counts = [plain(state.get("step")) for state in states]
        if odd := [rank for rank, count in enumerate(counts) if count != counts[0]]:
            raise MigrationError(
                f"The file of rank {odd[0]} is at step {counts[odd[0]]}, but the file of rank 0 "
                f"is at step {counts[0]}. Use the files of one save."
            )
        flat = [key for key, value in states[0].items() if is_tensor(value) and value.ndim]
        parts = {key: self._split(index, [s[key] for s in states]) for key in flat if key != "step"}
        return {
            name: {**states[0], **{key: part[name] for key, part in parts.items()}}
            for name in self.shapes[index]
        }

    def _split(self, index: int, pieces: Sequence[Any]) -> dict[str, Tensor]:
        shapes = {name: tuple(shape) for name, shape in self.shapes[index].items()}
        vectors = [as_tensor(piece) for piece in pieces]
        if self.is_stage_3:
            return split_by_parameter(vectors, shapes)
        gaps = self.ranks[0].get("param_alignment_paddings")
        return split_by_group(vectors, shapes, gaps and gaps[index])
