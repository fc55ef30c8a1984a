"""`jaxoptim inspect`."""

from typing import Annotated, Any

import typer

from bridges.cli.checkpoint_flags import Checkpoint, Weights, With, as_flag, naming_flags
from bridges.cli.output import print_json, print_table, say
from jaxoptim.core.errors import listing


def inspect(
    checkpoint: Checkpoint,
    others: With = None,
    weights: Weights = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with all names.")] = False,
) -> None:
    """Show what a torch checkpoint holds, and what is ambiguous. No code in it is run."""
    from bridges.formats import read_files
    from bridges.formats.files import Files
    from bridges.resolve.survey import survey

    files = Files.at([checkpoint, *(others or ())])
    with naming_flags(), files.naming_errors():
        facts = survey(read_files(files, weights or None), as_flag)
    if as_json:
        print_json(facts)
    else:
        _show(facts)


def _show(facts: dict[str, Any]) -> None:
    weights = facts["weights"]
    dtypes = ", ".join(f"{count} {dtype}" for dtype, count in weights["dtypes"].items())
    ties = f", {weights['tied']} more names tied to them" if weights["tied"] else ""
    say(f"Format: {facts['format']}")
    say(f"Weights: {weights['tensors']} tensors ({dtypes}), {weights['entries']:,} entries{ties}")
    for each in facts["optimizers"]:
        say(f"Optimizer at {each['key']!r}: {_state(each)}; slots {', '.join(each['slots'])}")
        rows = (
            (
                index,
                group["parameters"],
                "unknown" if group["names"] is None else listing(group["names"], most=3),
                ", ".join(f"{key}={value}" for key, value in group["settings"].items()),
            )
            for index, group in enumerate(each["groups"])
        )
        print_table(("Group", "Parameters", "Names", "Settings"), rows)
    for each in facts["schedulers"]:
        say(f"Scheduler at {each['key']!r}: {_state(each)}")
    if facts["loss_scale"] is not None:
        say(f"Loss scale: {facts['loss_scale']}")
    for title, lines in (("Notes", facts["notes"]), ("Ambiguous or missing", facts["ambiguous"])):
        say()
        say(f"{title}:" if lines else "Nothing is ambiguous.", "bold")
        for line in lines:
            say(f"- {line}")


def _state(facts: dict[str, Any]) -> str:
    step = "no step count" if facts["step"] is None else f"step {facts['step']}"
    return f"{facts['class'] or 'class unknown'}, {step}"
