"""Parity and the benchmarks on a GPU, in at most 8 minutes.

    python benchmarks/accelerator.py [--minutes 8] [--cpu] [PART ...]

It uses the machine's own torch and JAX, and jaxoptim from this checkout. It needs no installation
of jaxoptim and no network, only jaxoptim's dependencies and pytest.

First parity runs, while each benchmark compiles in a process of its own. Then the benchmarks are
timed one at a time, so that the GPU is quiet. The compile times come from the busy first phase.
A part that fails or is late is named at the end, and the exit status is then 1.
"""

import argparse
import multiprocessing
import os
import sys
import time
from multiprocessing.synchronize import Event
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))
# Many processes share the GPU, so none may take most of its memory at the start.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

FIRST_PHASE = 0.55
"""The share of the time that parity and compiling may take."""


def all_parts() -> dict:
    import speed

    return speed.PARTS


def run_part(name: str, backend: str, bandwidth: float, compiled: Event, turn: Event) -> None:
    """In a child process: compiles a part's tables, waits for its turn, and times them."""
    import harness
    import jax

    if jax.default_backend() != backend:
        sys.exit(f"{name}: JAX could not open the {backend} device.")
    tables = list(all_parts()[name]())
    compiled.set()
    turn.wait()
    for table in tables:
        harness.show(table, bandwidth)


class Benchmark:
    """One part in a process of its own, so that a crash loses only that part."""

    def __init__(self, name: str, backend: str, bandwidth: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._compiled, self._turn = context.Event(), context.Event()
        arguments = name, backend, bandwidth, self._compiled, self._turn
        self._process = context.Process(target=run_part, args=arguments, daemon=True)
        self._process.start()

    def wait_until_compiled(self, deadline: float) -> None:
        """Stops the process if it is not ready by then, because it would disturb the timings."""
        while self._process.is_alive() and not self._compiled.is_set():
            if time.monotonic() > deadline:
                self._process.kill()
            self._process.join(0.2)

    def measure(self, deadline: float) -> bool:
        """Lets the part print its tables. Returns whether it finished."""
        if self._process.is_alive():
            self._turn.set()
        self._process.join(max(deadline - time.monotonic(), 0))
        self._process.kill()
        self._process.join()
        return self._process.exitcode == 0


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "parts", nargs="*", help="parity, or parts of the benchmarks. By default, all."
    )
    parser.add_argument("--minutes", type=float, default=8, help="The time limit.")
    parser.add_argument("--cpu", action="store_true", help="Run even without a GPU.")
    arguments = parser.parse_args()
    seconds = 60 * arguments.minutes - 15  # The rest is for ending the processes.

    import harness
    import jax
    import parity

    known = ["parity", *all_parts()]
    names = arguments.parts or known
    if unknown := set(names) - set(known):
        parser.error(f"Unknown parts {sorted(unknown)}. Choose from {', '.join(known)}.")
    if not (harness.TORCH_DEVICE == "cuda" or arguments.cpu):
        parser.error(
            f"This needs a GPU in both JAX and torch. JAX runs on {jax.default_backend()}, "
            f"and torch on {harness.TORCH_DEVICE}. Install their CUDA builds, or pass --cpu."
        )
    backend, bandwidth = jax.default_backend(), harness.show_machine()
    benchmarks = {name: Benchmark(name, backend, bandwidth) for name in names if name != "parity"}
    first_deadline = start + seconds * (FIRST_PHASE if benchmarks else 1)
    passed = {"parity": parity.run(first_deadline)} if "parity" in names else {}
    sys.stdout.flush()
    for benchmark in benchmarks.values():
        benchmark.wait_until_compiled(first_deadline)
    for index, (name, benchmark) in enumerate(benchmarks.items()):
        # A part that hangs must leave time for those after it.
        left, waiting = start + seconds - time.monotonic(), len(benchmarks) - index
        passed[name] = benchmark.measure(time.monotonic() + left * min(3 / waiting, 1))
    print(f"\nFinished in {time.monotonic() - start:.0f} s.")
    if failed := [name for name, ok in passed.items() if not ok]:
        sys.exit(f"These parts failed or ran out of time: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
