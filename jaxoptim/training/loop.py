"""`learn`: a multi-task training loop for Flax that follows Emmental's."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal

import flax.linen as nn
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxoptim.core.errors import ConfigError, MigrationError
from jaxoptim.core.fields import PositiveCount, checked
from jaxoptim.recipe.loop import WEIGHTED_LOSS, Loop, Mode, TaskScheduler, Unit
from jaxoptim.recipe.recipe import Recipe
from jaxoptim.training import loop_settings as settings
from jaxoptim.training.batches import Batches, check_batches, step_inputs, total_batches
from jaxoptim.training.best import BestRuns
from jaxoptim.training.checkpoint import Checkpoints
from jaxoptim.training.checkpoint.paths import Directory, check_can_create
from jaxoptim.training.checkpoint.restoring import read_checkpoint
from jaxoptim.training.gradient_step import LossFn
from jaxoptim.training.learners import learner_for
from jaxoptim.training.log_metrics import MetricReader, Metrics, Scorer
from jaxoptim.training.losses import RunningLosses
from jaxoptim.training.multitask import MultitaskStep, Tasks, gradient_step
from jaxoptim.training.progress import progress_bar
from jaxoptim.training.run import Run, recipe_and_tx
from jaxoptim.training.trainer import LoopState, Trainer
from jaxoptim.training.writers import checked_writers, close, configured_writers

_PREEMPTED = "SIGTERM stopped the run at step {}, which is saved in {}. Continue with resume=True."
_PAST_ITS_BATCHES = (
    "Nothing was trained: the run has had {} batches, and there are no more. epochs= and steps= "
    "count from the start of the run, so increase them to include the batches already used."
)


def learn(
    model: nnx.Module | nn.Module,
    optimizer: Recipe | optax.GradientTransformation | Run,
    loss_fn: LossFn,
    batches: Batches,
    tasks: Tasks,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    compute_dtype: Any = None,
    metric: Literal["loss"] | Callable[[Metrics], Any] | None = None,
    callback: Callable[[int, Metrics], Any] | None = None,
    log_every: float | None = None,
    checkpoint: Directory | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    mesh: Mesh | None = None,
    progress: bool = True,
    task_scheduler: str | TaskScheduler | None = None,
    seed: int | None = None,
    log_unit: Unit | None = None,
    evaluate: Scorer | None = None,
    score: Scorer | None = None,
    best: Mapping[str, Mode] | None = None,
    patience: int | None = None,
    on_log: Callable[[Run, Metrics], Any] | None = None,
    writer: Any = None,
) -> Run:
    """Trains a Flax model on one or more tasks.

    One step trains on one batch, even if it does not close an accumulation window. The last step
    always closes its window. `epochs` and `steps` count from the start of the run, so a resumed run
    skips the batches that it has already used. A recipe from a complete Emmental config sets the
    defaults of the keywords.

    Args:
        model: An NNX model, which is trained in place, or a Linen module. Bind a Linen module to
            its variables, unless `optimizer` is a `Run`. Its trained variables are
            `{"params": run.params, **run.buffers}`.
        optimizer: A `Recipe`, any optax transformation, or a `Run` to continue.
        loss_fn: Takes the model and a batch, and returns `{task: loss}`. It may also return a pair
            of the losses and the outputs for `score`. See `multitask_step`.
        batches: The batches of one epoch, a function from the epoch's number (from 0) to its
            batches, or a mapping from names to several of these. To shuffle, use a function, so
            that a resumed run sees the same order.
        tasks: The weight of each task, or only the names of the tasks.
        epochs: The length of the run. The default is the recipe's length, or else one epoch.
        steps: The length of the run in batches, instead of `epochs`.
        compute_dtype: The dtype for mixed precision. See `multitask_step`.
        metric: The metric for `reduce_on_plateau`. "loss" passes the running loss at every step. A
            function is called with the metrics of every log.
        callback: Called at every log with the step and a dict of metrics. The dict has `epoch`, the
            means `loss` and `loss/<task>` since the last log, the values of `jaxoptim.metrics`, and
            the results of `evaluate` and `score`.
        log_every: The interval between logs. By default, there is a log after each epoch. The run
            always ends with a log.
        checkpoint: A folder for the latest checkpoint and the best runs, on a disk or under
            `gs://`. On SIGTERM, `learn` saves the run there and returns.
        checkpoint_every: The number of steps between saves. By default, each epoch ends with one.
        resume: Whether to continue from `checkpoint`, if it holds a saved run.
        mesh: The devices to run on. Batches are sharded over its first axis. Variables that are not
            on the mesh yet are replicated.
        progress: Whether to show a progress bar on stderr.
        task_scheduler: The order of several loaders: "round_robin" (the default), "sequential",
            "mixed", or a `TaskScheduler` with options.
        seed: The seed for "round_robin" and for a Linen module's random streams. The default is 0.
        log_unit: What `log_every` counts: "batch" (the default), "epoch" or "sample".
        evaluate: Called at every log with the model in evaluation mode. It returns
            `{name: number}`, which is added to the metrics.
        score: Like `evaluate`, but receives the outputs that `loss_fn` returned since the last log,
            as NumPy arrays concatenated along their first axis.
        best: Maps names of metrics to "min" or "max". At the end, the best run by the first metric
            is loaded into the model and returned.
        patience: Stops the run after this many logs in a row without a new best value.
        on_log: Called at every log with a copy of the `Run` and the metrics. The run stops if it
            returns true.
        writer: One or several objects with a method `log(metrics, step=...)`, such as a
            `TensorBoardWriter`, a `JsonLinesWriter` or a wandb run.

    Returns:
        The run after the last step. With `best` or `patience`, the best run.

    Raises:
        ConfigError: An argument is invalid, or `loss_fn` returns something invalid.
        MigrationError: `checkpoint` already holds a saved run, and `resume` is false.
    """
    settings.check_functions(callback=callback, evaluate=evaluate, score=score, on_log=on_log)
    checkpoint_every = checked("learn", "checkpoint_every", checkpoint_every, PositiveCount | None)
    patience = checked("learn", "patience", patience, PositiveCount | None)
    has_scores = evaluate is not None or score is not None
    recipe, tx = (
        (optimizer.recipe, optimizer.tx) if isinstance(optimizer, Run) else recipe_and_tx(optimizer)
    )
    keywords = {"task_scheduler": task_scheduler, "seed": seed, "best": best, "metric": metric}
    loop = settings.merge_keywords(
        recipe, keywords | {"log_every": log_every, "log_unit": log_unit}
    )
    loop = _with_best(loop, patience, has_scores)
    if loop.online_eval and score is None:
        warnings.warn(
            "The config asks for online_eval. Return outputs from loss_fn, and pass score=.",
            stacklevel=2,
        )
    epochs, steps = settings.run_length(epochs, steps, recipe)
    check_batches(batches, epochs)
    total = steps if epochs is None else total_batches(batches, loop, epochs)
    settings.warn_if_too_long(total, recipe)
    step = _step(loop, loss_fn, tasks, compute_dtype, mesh)
    learner = learner_for(model, mesh, loop.seed)
    logs = settings.log_folder(loop)
    folder = settings.checkpoint_folder(loop, logs, checkpoint, checkpoint_every, resume)

    with contextlib.ExitStack() as stack:
        checkpoints = (
            None if folder is None else stack.enter_context(Checkpoints(folder, loop.keep))
        )
        best_runs, stored = BestRuns(dict(loop.best), folder, stack), None
        if checkpoints is not None and _resumes(checkpoints, resume):
            run, stored = read_checkpoint(checkpoints.directory, (recipe, tx), learner.like(), None)
            best_runs.resume()
        else:
            run = optimizer if isinstance(optimizer, Run) else learner.new_run(optimizer)
        settings.check_metric(loop, callable(metric), has_scores, run.opt_state)
        writers = configured_writers(loop, logs) if writer is None else checked_writers(writer)
        stack.callback(close, writers)
        start = run.calls
        learner.load(run)
        del run  # Frees the arrays as the learner copies them.
        learner.own_arrays()
        trainer = Trainer(
            loop=loop,
            learner=learner,
            step=step,
            mesh=mesh,
            state=LoopState.restored(stored, start, step.weights),
            done=start,
            reader=MetricReader(step.weights, evaluate, score, _awaited(loop, best is None)),
            plateau=None if recipe is None else recipe.plateau,
            metric=metric if callable(metric) else None,
            callback=callback,
            on_log=on_log,
            writers=writers,
            best=best_runs,
            patience=patience,
            checkpoints=checkpoints,
            checkpoint_every=checkpoint_every,
        )
        max_steps = 0 if trainer.is_over else None if steps is None else max(steps - start, 0)
        with progress_bar(start, total, progress) as advance_bar:
            for inputs in step_inputs(batches, loop, trainer.state.position, epochs, max_steps):
                advance_bar(inputs.epoch, trainer.train(inputs))
                trainer.after_step(inputs)
                if trainer.is_over:
                    break
        if not trainer.is_preempted:
            best_runs.load_into(learner)

    # Starting a finished job again is not a mistake, so it gets no warning.
    had_finished = stored is not None and (total in (None, start) or trainer.is_over)
    if trainer.is_preempted:
        warnings.warn(_PREEMPTED.format(trainer.done, folder), stacklevel=2)
    elif trainer.done == start > 0 and not had_finished:
        warnings.warn(_PAST_ITS_BATCHES.format(start), stacklevel=2)
    return learner.run()


def _with_best(loop: Loop, patience: int | None, has_scores: bool) -> Loop:
    """Makes sure that `patience` has a metric to watch."""
    if patience is None or loop.best:
        return loop
    if has_scores:
        raise ConfigError("patience= needs a metric to watch. Pass best={name: 'min' or 'max'}.")
    return dataclasses.replace(loop, best=[("loss", "min")])


def _step(
    loop: Loop, loss_fn: LossFn, tasks: Tasks, compute_dtype: Any, mesh: Mesh | None
) -> MultitaskStep:
    is_configured = compute_dtype is None
    step = gradient_step(loss_fn, tasks, loop.compute_dtype if is_configured else compute_dtype)
    readers: dict[str | None, Callable[[RunningLosses], Any]] = {
        "loss": RunningLosses.overall,
        WEIGHTED_LOSS: functools.partial(RunningLosses.weighted, weights=step.weights),
    }
    step = dataclasses.replace(step, plateau=readers.get(loop.metric))
    # A config may ask for float16 without a loss scale, as apex's O3 does.
    return MultitaskStep(step, mesh, donate=True, may_underflow=is_configured)


def _resumes(checkpoints: Checkpoints, resume: bool) -> bool:
    check_can_create(checkpoints.directory)  # Fail now, not after the first epoch.
    if not checkpoints.steps:
        return False
    if not resume:
        raise MigrationError(
            f"{checkpoints.directory} already holds a checkpoint. Pass resume=True to continue "
            "from it, or choose another folder with checkpoint=."
        )
    return True


def _awaited(loop: Loop, is_configured: bool) -> dict[str, tuple[str, bool]]:
    """The metrics that logs must have. As in Emmental, a config's checkpoint_metric is optional."""
    purpose = "The config's checkpoint_metric" if is_configured else "A key of best="
    awaited = {name: (purpose, is_configured) for name, _ in loop.best}
    if loop.metric not in (None, WEIGHTED_LOSS):
        awaited[str(loop.metric)] = ("The plateau's metric", False)
    return awaited
