"""`jaxoptim migrate`."""

import itertools
import pathlib
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

import jaxoptim
from bridges.cli import checkpoint_flags as flags
from bridges.cli.checkpoint_flags import Checkpoint, Weights, With
from bridges.cli.output import print_error, say
from bridges.description.notes import Level, as_sentences
from jaxoptim.core.errors import ConfigError
from jaxoptim.dialects.schema import unquoted

_STAGES = ("Reading", "Converting", "Stepping both sides", "Writing", "Reading back", "Done")


def _flag(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def migrate(
    checkpoint: Checkpoint,
    out: Annotated[str, typer.Argument(help="The folder to write, on a disk or under gs://.")],
    others: With = None,
    weights: Weights = None,
    names: Annotated[
        str | None,
        _flag("FILE|A,B", "The names of the optimizer's parameters in its order, or INDEX=NAME."),
    ] = None,
    model: Annotated[
        str | None, _flag("MODULE:FUNCTION", "A function that builds the torch model.")
    ] = None,
    base: Annotated[str | None, _flag("FOLDER", "The base model of LoRA adapters.")] = None,
    frozen: Annotated[list[str] | None, _flag("GLOB", "Frozen parameters. Repeatable.")] = None,
    optimizer: Annotated[
        list[str] | None,
        _flag(
            "NAME",
            "The optimizer's class, such as AdamW. 'none' loads only the weights. Repeatable.",
        ),
    ] = None,
    scheduler: Annotated[
        str | None, _flag("NAME", "One of torch's or the Trainer's schedulers, or 'none'.")
    ] = None,
    scheduler_arg: Annotated[
        list[str] | None, _flag("KEY=VALUE", "An argument of that scheduler. Repeatable.")
    ] = None,
    rate: Annotated[
        str | None,
        _flag(
            "MODULE:FUNCTION",
            "A function from the update's number to its learning rate, if the loop set the rate "
            "by hand.",
        ),
    ] = None,
    recipe: Annotated[
        pathlib.Path | None, _flag("FILE", "The run's config, or a recipe as JSON.")
    ] = None,
    fact: Annotated[
        list[str] | None, _flag("KEY=VALUE", "A fact that the config needs. Repeatable.")
    ] = None,
    max_norm: Annotated[
        float | None, _flag("X", "The limit for clipping the gradients' norm.")
    ] = None,
    norm_type: Annotated[float, _flag("P", "The order of that norm.")] = 2.0,
    clip_value: Annotated[
        float | None, _flag("X", "The limit for clipping each entry of the gradients.")
    ] = None,
    adaptive_clip: Annotated[float | None, _flag("X", "The factor of adaptive clipping.")] = None,
    accumulate: Annotated[int | None, _flag("N", "The number of micro-batches per update.")] = None,
    average: Annotated[
        str | None,
        _flag(
            "DECAY",
            "The decay with which a saved average of the weights continues. 'none' drops it.",
        ),
    ] = None,
    total_steps: Annotated[
        int | None, _flag("N", "The number of updates in the whole run.")
    ] = None,
    steps_per_epoch: Annotated[
        int | None, _flag("N", "The number of updates per scheduler step.")
    ] = None,
    scheduler_steps_per_update: Annotated[
        int | None, _flag("N", "The number of scheduler steps per update.")
    ] = None,
    step: Annotated[
        int | None, _flag("N", "The number of updates so far, if the checkpoint has no count.")
    ] = None,
    like: Annotated[
        str | None, _flag("MODULE:FUNCTION", "A function that builds the Flax model.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        _flag(
            "TORCH=FLAX",
            "A name that differs in the Flax model. NAME= drops the tensor. Repeatable.",
        ),
    ] = None,
    convert: Annotated[
        list[str] | None, _flag("NAME=LAYOUT", "A weight's layout in the Flax model. Repeatable.")
    ] = None,
    join: Annotated[
        list[str] | None,
        _flag("NAME=A,B", "Sibling layers that share one leaf in the Flax model. Repeatable."),
    ] = None,
    layer_axis: Annotated[
        int, _flag("N", "The axis of the layers in the Flax model's stacked leaves.")
    ] = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing checkpoint.")
    ] = False,
) -> None:
    """Convert a torch checkpoint to an Orbax folder, and check the result against torch."""
    from bridges.resolve.options import Options
    from jaxoptim.training.checkpoint import folder

    if not overwrite and folder.holds_checkpoint(folder.as_folder(out)):
        raise ConfigError(f"{out} already holds a checkpoint. Pass --overwrite to replace it.")
    folder.check_writable(out, overwrite)
    with flags.naming_flags():
        lengths = {"total_steps": total_steps, "steps_per_epoch": steps_per_epoch}
        facts = {k: v for k, v in lengths.items() if v is not None} | flags.values("--fact", fact)
        renames = {old: new or None for old, new in flags.pairs("--rename", rename).items()}
        joins = {
            name.strip(): [member.strip() for member in members.split(",")]
            for name, members in flags.pairs("--join", join).items()
        }
        options = Options(
            like=flags.built_model("--like", like) if like else None,
            rename=renames or None,
            convert=flags.pairs("--convert", convert) or None,
            join=joins or None,
            layer_axis=layer_axis,
            model=flags.built_model("--model", model) if model else None,
            base=base,
            weights=weights or None,
            names=flags.read_names(names),
            frozen=[glob for glob in frozen if glob] if frozen else None,
            optimizer=_optimizer(optimizer or []),
            scheduler=_scheduler(scheduler, flags.values("--scheduler-arg", scheduler_arg)),
            recipe=None if recipe is None else flags.read_recipe(recipe, facts),
            max_norm=max_norm,
            norm_type=norm_type,
            clip_value=clip_value,
            adaptive_clip=adaptive_clip,
            accumulate=accumulate,
            average=False if average == "none" else unquoted(average),
            total_steps=total_steps,
            steps_per_epoch=steps_per_epoch,
            step=step,
            rate=rate and flags.function("--rate", rate),
            scheduler_steps_per_update=scheduler_steps_per_update,
        )
        columns = TextColumn("{task.description:<20}"), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True)) as progress:
            task = progress.add_task(_STAGES[0], total=len(_STAGES) - 1)

            def reach(stage: str) -> None:
                progress.update(task, description=stage, completed=_STAGES.index(stage))

            lines = _migrate([checkpoint, *(others or ())], out, options, overwrite, reach)
    for line in lines:
        say(line)


def _optimizer(names: list[str]) -> Any:
    if len(names) != 1:
        return names or None
    return False if names[0].lower() == "none" else names[0]


def _scheduler(name: str | None, arguments: dict[str, Any]) -> Any:
    if name is None and arguments:
        raise ConfigError("--scheduler-arg needs --scheduler, the scheduler's name.")
    if name is not None and name.lower() == "none":
        return False
    return {"name": name, **arguments} if arguments else name


def _migrate(
    paths: Sequence[str], out: str, options: Any, overwrite: bool, reach: Callable[[str], None]
) -> list[str]:
    """Converts, checks and writes the run, and returns the report."""
    from bridges.description.tensors import borrowing
    from bridges.formats import read_files
    from bridges.formats.files import Files
    from bridges.layouts import spans_hosts
    from bridges.parity.migration import compare_steps
    from bridges.readers.records import shared_reading
    from bridges.resolve.resolution import Resolution
    from bridges.to_jax import to_jax
    from jaxoptim.training.checkpoint.comparing import first_difference

    with (
        shared_reading(spans_hosts(options.like)),
        (files := Files.at(paths)).naming_errors(),
        borrowing(),
    ):
        resolution = Resolution(read_files(files, options.weights), options)
        reach("Converting")
        run, notes = to_jax(
            resolution.run, options.like, options.rename, options.convert, options.stacking
        )
    reach("Stepping both sides")
    verdict = compare_steps(resolution, run)
    if not verdict.ok:
        _fail(
            f"after {verdict.steps} steps on both sides, {_figures(verdict)}. Nothing was written."
        )
    reach("Writing")
    jaxoptim.save(out, run, overwrite=overwrite)
    reach("Reading back")
    if (name := first_difference(out, run)) is not None:
        _fail(f"{name} did not come back as it was written. Do not use {out}.")
    reach("Done")
    risks = [note for note in notes if note.level is not Level.INFO]
    classes = " and ".join(dict.fromkeys(str(each.kind) for each in resolution.optimizers))
    sections = {
        "Assumed, and not checked. These can make the loss differ from torch's": as_sentences(
            risks, flags.as_flag
        ),
        "Notes": as_sentences((note for note in notes if note not in risks), flags.as_flag),
        "Checked": ["Every array reads back bit for bit.", _stepped(verdict, classes)],
    }
    report = [[f"{title}:", *(f"- {x}" for x in own), ""] for title, own in sections.items() if own]
    last = f"Wrote {out} at step {run.step}. jaxoptim.restore opens it."
    if risks:
        last += " Read the warnings above before you train."
    return [*itertools.chain(*report), last]


def _fail(cause: str) -> NoReturn:
    print_error(f"Verification FAILED: {cause}")
    raise typer.Exit(1)


def _figures(verdict: Any) -> str:
    return (
        f"{verdict.name!r} differs by {verdict.error:.1e} of its total change (bound "
        f"{verdict.bound:.1e})"
    )


def _stepped(verdict: Any, classes: str) -> str:
    if not verdict.steps:
        return (
            "No steps were compared: nothing is trained, or the optimizer needs the model's loss, "
            "a newer torch, or a package that is not installed."
        )
    if verdict.bound >= 1:
        return (
            f"{verdict.steps} steps on both sides show nothing: at this rate and precision, "
            f"rounding is as large as the change of {verdict.name!r}."
        )
    return (
        f"{verdict.steps} steps in torch and in JAX agree on {verdict.tensors} tensors: at worst, "
        f"{_figures(verdict)}. The torch side was {classes}, with the saved state loaded into it. "
        "The check assumes that this class trained the run, with the names and the schedule "
        "above."
    )
