"""`jaxoptim parity`."""

import dataclasses
import math
import sys
from typing import Annotated, Any

import jax
import typer
from rich.console import Console
from rich.progress import track

from bridges.cli.output import print_json, print_table, say
from bridges.parity.report import ParityReport
from jaxoptim.core.errors import ConfigError, suggestion
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES, Entry
from jaxoptim.dialects.schema import one_of, parse


def parity(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Check only a name (AdamW), a source (cerebras) or both (torch.SGD). "
            "The default is everything."
        ),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="float64 or float32. [default: float64, on a TPU float32]")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="How many updates to compare.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check every optimizer, and torch's schedules, against torch on this device."""
    dtype = parse(Annotated[str, one_of("float64", "float32")] | None, dtype, ("--dtype",))
    entries = _chosen(names or [])
    from bridges.cli.parity_cases import can_check, check  # It imports torch.

    # If a name matches no installed class, check it anyway. That raises an error with the reason.
    asked = [_chosen([name]) for name in names or ()]
    needed = [entry for own in asked if not any(map(can_check, own)) for entry in own]
    skipped = [entry for entry in entries if entry not in needed and not can_check(entry)]
    entries = [entry for entry in entries if entry not in skipped]
    absent = [f"{entry.source}.{entry.name}" for entry in skipped]
    bar: dict[str, Any] = {"console": Console(stderr=True), "disable": not sys.stderr.isatty()}
    reports = {e: check(e, dtype, steps) for e in track(entries, "Checking", transient=True, **bar)}
    device = jax.devices()[0].device_kind
    misses = sum(not report.ok for report in reports.values())
    if as_json:
        results = [_record(entry, report) for entry, report in reports.items()]
        print_json(
            {"device": device, "ok": not misses, "results": results, "not_installed": absent}
        )
    else:
        rows = [
            (e.source, e.name, r.steps, f"{r.error:.1e}", f"{r.bound:.1e}", _verdict(r))
            for e, r in reports.items()
        ]
        print_table(["Source", "Name", "Steps", "Error", "Bound", "Result"], rows)
        if absent:
            say(f"Not checked, because their classes are not installed: {', '.join(absent)}.")
        say(f"{len(reports) - misses} of {len(reports)} match torch on {device}.")
    if misses:
        raise typer.Exit(1)


def _chosen(names: list[str]) -> list[Entry]:
    entries = [*OPTIMIZERS, *(entry for entry in SCHEDULES if entry.source == "torch")]
    keys = {entry: (entry.name, entry.source, f"{entry.source}.{entry.name}") for entry in entries}
    known = {key.lower(): key for spellings in keys.values() for key in spellings}
    for name in names:
        if name.lower() not in known:
            raise ConfigError(
                f"There is no optimizer, schedule or source called {name!r}. "
                f"{suggestion(name, known.values())}"
            )
    wanted = {name.lower() for name in names} or set(known)
    return [entry for entry in entries if wanted & {key.lower() for key in keys[entry]}]


def _verdict(report: ParityReport) -> str:
    where = report.parameter if report.slot is None else f"{report.slot} of {report.parameter}"
    return "ok" if report.ok else f"MISS: {where} at step {report.step}"


def _record(entry: Entry, report: ParityReport) -> dict[str, Any]:
    fields = dataclasses.asdict(report)
    fields |= {k: None for k, v in fields.items() if isinstance(v, float) and not math.isfinite(v)}
    return {"source": entry.source, "name": entry.name, "ok": report.ok, **fields}
