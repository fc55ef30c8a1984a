"""Checks every optimizer and schedule on JAX's default device, with a process for each core.

torch runs on the CPU in float64, as the reference. `benchmarks/accelerator.py` calls this.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import torch

from bridges.cli import parity_cases
from jaxoptim.core import compat
from jaxoptim.core.registry import OPTIMIZERS, SCHEDULES
from tests.devices.cases import SCHEDULE_CASES

DTYPES = ("float64", "float32")
SCHEDULE_BOUNDS = {"float64": 1e-12, "float32": 1e-6}
ENTRIES = {
    f"{entry.source}.{entry.name}": entry
    for entry in (*OPTIMIZERS, *(each for each in SCHEDULES if each.source == "torch"))
}


class Result(NamedTuple):
    """An error beside its bound. `failure` is empty if the check passed."""

    error: float = np.nan
    bound: float = np.nan
    failure: str = ""


def check_steps(name: str, dtype: str) -> Result | None:
    """An optimizer, or a schedule under SGD, against torch. None if its package is missing."""
    if not parity_cases.can_check(ENTRIES[name]):
        return None
    report = parity_cases.check(ENTRIES[name], dtype, None)
    return Result(report.error, report.bound, "" if report.ok else str(report))


def check_values(name: str, dtype: str) -> Result:
    """A schedule on the device, against its float64 values on the host, relative to its peak."""
    rate, steps, bound = SCHEDULE_CASES[name], np.arange(1100), SCHEDULE_BOUNDS[dtype]
    with compat.enable_x64(dtype == "float64"):
        values = np.asarray(jax.jit(rate)(steps), np.float64)
    error = abs(values - rate(steps)).max() / rate(steps).max()
    return Result(error, bound, "" if error <= bound else f"error {error:.1e}, bound {bound:.0e}")


def start_worker(backend: str) -> None:
    torch.set_num_threads(1)
    # Without this, a worker that cannot open the device would check the CPU instead.
    jax.config.update("jax_default_device", jax.devices(backend)[0])


def run(deadline: float) -> bool:
    """Prints the errors, and returns whether all are within bounds. Stops at `deadline`."""
    dtypes = DTYPES[1:] if jax.default_backend() == "tpu" else DTYPES
    checks: list[tuple[Callable, str]] = [(check_steps, name) for name in ENTRIES]
    checks += [(check_values, name) for name in SCHEDULE_CASES]
    context, results = multiprocessing.get_context("spawn"), {}
    workers = min(os.cpu_count() or 1, 12)  # Each takes some of the device's memory.
    with context.Pool(workers, start_worker, [jax.default_backend()]) as pool:
        jobs = {(f, n, d): pool.apply_async(f, (n, d)) for f, n in checks for d in dtypes}
        for key, job in jobs.items():
            try:
                results[key] = job.get(max(deadline - time.monotonic(), 0))
            except multiprocessing.TimeoutError:
                results[key] = Result(failure="no result in time")
            except Exception as error:
                results[key] = Result(failure=repr(error)[:500])

    def worst(check: Callable, names: list[str]) -> str:
        """The cells of a row: in each dtype, the error that is nearest to its bound."""
        found = ([results[check, name, dtype] for name in names] for dtype in dtypes)
        found = (max(each, key=lambda r: (bool(r.failure), r.error / r.bound)) for each in found)
        return "".join(
            f" {r.error:.1e} | {r.bound:.1e}{' FAILS' if r.failure else ''} |" for r in found
        )

    absent = [name for name in ENTRIES if results[check_steps, name, dtypes[0]] is None]
    scheduled = [name for name, entry in ENTRIES.items() if entry in SCHEDULES]
    print(f"\n| Parity on {jax.devices()[0].device_kind} |", *(f"{d} | Bound |" for d in dtypes))
    print("|---|" + "--:|--:|" * len(dtypes))
    rows = {name: worst(check_steps, [name]) for name in ENTRIES if name not in absent + scheduled}
    rows[f"The worst of {len(scheduled)} torch schedulers"] = worst(check_steps, scheduled)
    cases = list(SCHEDULE_CASES)
    rows[f"The worst of {len(cases)} schedules, against the host"] = worst(check_values, cases)
    for title, cells in rows.items():
        print(f"| {title} |{cells}")
    failures = {key: each.failure for key, each in results.items() if each and each.failure}
    made = sum(each is not None for each in results.values())
    print(f"\n{made - len(failures)} of {made} checks pass.")
    if absent:
        print(f"Not checked, because their packages are not installed: {', '.join(absent)}.")
    for (_, name, dtype), failure in failures.items():
        print(f"- {name}, {dtype}: {failure}")
    return not failures
