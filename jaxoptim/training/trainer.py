"""The body of `learn`'s loop: take a step, then log, keep the best run and save, as needed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from jaxoptim.recipe.loop import WEIGHTED_LOSS, Loop
from jaxoptim.training.batches import Position, StepInput
from jaxoptim.training.best import BestRuns
from jaxoptim.training.checkpoint import Checkpoints
from jaxoptim.training.checkpoint.hosts import Hosts
from jaxoptim.training.devices import on_mesh
from jaxoptim.training.learners import Learner, copy_of
from jaxoptim.training.log_clock import LogClock
from jaxoptim.training.log_metrics import MetricReader, Metrics
from jaxoptim.training.losses import RunningLosses
from jaxoptim.training.multitask import MultitaskStep
from jaxoptim.training.outputs import Outputs
from jaxoptim.training.run import Run
from jaxoptim.training.writers import write
from jaxoptim.transforms.plateau import Plateau, report_metric


@dataclasses.dataclass
class LoopState:
    """What the loop needs in addition to the `Run` to resume exactly.

    Attributes:
        position: The position in the data.
        running: The losses since the last log.
        outputs: The outputs since the last log.
        clock: The counters that decide when a log is due.
        evaluations: The number of logs that were candidates for the best run.
        metric: The latest value of the metric that a config's plateau scheduler reads.
    """

    position: Position
    running: RunningLosses
    outputs: Outputs = dataclasses.field(default_factory=Outputs)
    clock: LogClock = dataclasses.field(default_factory=LogClock)
    evaluations: int = 0
    metric: float | None = None

    def stored(self) -> dict[str, Any]:
        """The state as JSON data."""
        return {
            **self.position._asdict(),
            "losses": dataclasses.asdict(jax.tree.map(float, self.running)),
            "outputs": self.outputs.stored(),
            "clock": dataclasses.asdict(self.clock),
            "evaluations": self.evaluations,
            "metric": None if self.metric is None else str(self.metric),  # JSON has no NaN.
        }

    @classmethod
    def restored(cls, stored: Any, calls: int, tasks: Mapping[str, float]) -> "LoopState":
        """The inverse of `stored`. If `learn` did not save the run, skips its `calls` batches."""
        if not (isinstance(stored, Mapping) and {"epoch", "batches", "losses"} <= stored.keys()):
            return cls(Position(0, calls), RunningLosses.zeros(tasks))
        sums, examples = (
            {task: float(stored["losses"][field].get(task, 0.0)) for task in tasks}
            for field in ("sums", "examples")
        )
        # The first release stored only the position and the losses.
        return cls(
            Position(stored["epoch"], stored["batches"]),
            RunningLosses(sums, examples),
            Outputs(stored.get("outputs")),
            LogClock(**stored.get("clock", {})),
            stored.get("evaluations", 0),
            None if stored.get("metric") is None else float(stored["metric"]),
        )


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """The state of one call of `learn`. Most fields are its keywords."""

    loop: Loop
    learner: Learner
    step: MultitaskStep
    mesh: Mesh | None
    state: LoopState
    done: int
    reader: MetricReader
    plateau: Plateau | None
    metric: Callable[[Metrics], Any] | None
    callback: Callable[[int, Metrics], Any] | None
    on_log: Callable[[Run, Metrics], Any] | None
    writers: list[Any]
    best: BestRuns
    patience: int | None
    checkpoints: Checkpoints | None
    checkpoint_every: int | None
    hosts: Hosts = dataclasses.field(default_factory=Hosts)
    is_stopped: bool = False
    is_preempted: bool = False

    @property
    def is_over(self) -> bool:
        """Whether the run must stop before its batches end."""
        waited = self.state.evaluations - self.best.last_improved()
        has_waited = self.patience is not None and waited >= self.patience
        return has_waited or self.is_stopped or self.is_preempted

    def train(self, inputs: StepInput) -> RunningLosses:
        """Takes one step, and returns the running losses."""
        state = self.state
        state.running, outputs = self.learner.train(
            self.step, inputs.batches, state.running, inputs.ends_run
        )
        state.position, self.done = inputs.position, self.done + 1
        if self.reader.score is not None:
            state.outputs.add(outputs)
        return state.running

    def after_step(self, inputs: StepInput) -> None:
        loop, state = self.loop, self.state
        is_due = state.clock.tick(loop, inputs, self.done)
        evaluates = is_due or (inputs.ends_run and loop.evaluate_at_end)
        is_checkpoint = state.clock.logs % (loop.logs_per_checkpoint or 1) == 0 or not is_due
        is_kept = evaluates and is_checkpoint
        is_kept &= state.clock.time(loop, inputs, self.done) >= loop.runway
        with on_mesh(self.mesh):
            values = {}
            if (is_due or inputs.ends_run) and self._has_readers():
                values = self._log(inputs, evaluates)
            elif loop.write_every_step and self.writers:
                write(self.writers, state.running.means(), self.done)
            self._feed_plateau(values)
        if is_kept:
            state.evaluations += 1
            self.best.offer(values, state.evaluations, self.learner)
        if evaluates:
            state.running = RunningLosses.zeros(self.step.weights)
        if self.checkpoints is not None:
            self.is_preempted = self.checkpoints.preempted() and not inputs.ends_run
            if self._saves(inputs, is_kept) or inputs.ends_run or self.is_over:
                # Finish saving the best run first: a resumed run could not recreate it.
                self.best.wait()
                self.checkpoints.save(self.learner.run(), position=state.stored())

    def _has_readers(self) -> bool:
        """Whether anything uses the metrics. Reading them makes the host wait for the device."""
        functions = self.metric, self.callback, self.on_log, self.reader.evaluate, self.reader.score
        has_function = any(function is not None for function in functions)
        # Another host may have a writer or a callback, and all of them must log together.
        return has_function or bool(self.writers or self.loop.best) or self.hosts.count > 1

    def _saves(self, inputs: StepInput, is_kept: bool) -> bool:
        if self.checkpoint_every is not None:
            return self.done % self.checkpoint_every == 0
        return inputs.ends_epoch if self.loop.logs_per_checkpoint is None else is_kept

    def _log(self, inputs: StepInput, evaluates: bool) -> Metrics:
        learner = self.learner
        values = self.reader.of_training(inputs.epoch, self.state.running, learner.opt_state)
        if evaluates:
            values = self.reader.with_scores(values, learner, self.state.outputs)
        # Hosts with different scores would save or stop at different steps, and then hang.
        values = self.hosts.share(values)[0]
        if self.metric is not None and (value := self.metric(values)) is not None:
            learner.opt_state = report_metric(learner.opt_state, value)
            values["metric"] = float(value)
        write(self.writers, values, self.done)
        if self.callback is not None:
            self.callback(self.done, dict(values))
        stops = self.on_log is not None and self.on_log(copy_of(learner.run()), dict(values))
        self.is_stopped = any(self.hosts.share(bool(stops)))
        return values

    def _feed_plateau(self, values: Metrics) -> None:
        """Passes the latest value of its metric to a config's plateau, as often as Emmental."""
        name, state = self.loop.metric, self.state
        # The step passes the losses itself.
        if self.plateau is None or name in (None, "loss", WEIGHTED_LOSS):
            return
        is_read = self.done > self.plateau.start and self.done % self.plateau.every == 0
        if is_read and str(name).startswith("loss/"):
            values = state.running.means()
        state.metric = values.get(str(name), state.metric)
        if is_read and state.metric is not None:
            self.learner.opt_state = report_metric(self.learner.opt_state, state.metric)
