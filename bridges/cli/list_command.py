"""`jaxoptim list`."""

from typing import Annotated

import typer

from bridges.cli.output import print_json, print_table, say
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES
from jaxoptim.dialects.schema import one_of, parse


def list_all(
    source: Annotated[str | None, typer.Option(help="Show only this source.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the names as JSON.")] = False,
) -> None:
    """Show every optimizer and schedule by source, with its arguments."""
    sources = list(dict.fromkeys(["torch", *(e.source for e in (*OPTIMIZERS, *SCHEDULES))]))
    if source is not None:
        sources = [parse(Annotated[str, one_of(*sources)], source, ("--source",))]
    found = {
        name: {
            kind: sorted((e for e in registry if e.source == name), key=lambda e: e.name.lower())
            for kind, registry in (("optimizers", OPTIMIZERS), ("schedules", SCHEDULES))
        }
        for name in sources
    }
    if as_json:
        print_json({s: {k: [e.name for e in found[s][k]] for k in found[s]} for s in found})
        return
    for name, kinds in found.items():
        for kind, entries in kinds.items():
            if entries:
                rows = [(entry.name, entry.signature()) for entry in entries]
                print_table([f"{name} {kind}", "arguments"], rows)
                say()
    say("torch's ReduceLROnPlateau needs a metric, so it is a wrapper: jaxoptim.reduce_on_plateau.")
