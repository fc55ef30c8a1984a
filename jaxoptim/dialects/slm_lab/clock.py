"""How calls of `update` relate to the frames and iterations that SLM-Lab's schedules count."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jaxoptim.dialects.facts import require_fact
from jaxoptim.dialects.messages import KeyPath
from jaxoptim.dialects.schema import Count, PositiveCount, parse
from jaxoptim.dialects.sections import SharedSection
from jaxoptim.schedules.base import Schedule
from jaxoptim.schedules.stretch import PerEpoch, Strided

SOFT_ACTOR_CRITICS = ("softactorcritic", "sac", "crossq")


@dataclasses.dataclass(frozen=True)
class Clock:
    """The timing of a run, which alternates playing frames and a training iteration.

    Attributes:
        version: Version 4 sets a scheduler to the current frame before each update. Version 5 steps
            it after each iteration.
        frames: The number of frames for each iteration, if it is known.
        updates: The number of updates of one network in an iteration, if it is known.
        start: The number of frames that are played before training starts.
    """

    version: int
    frames: int | None
    updates: int | None = 1
    start: int = 0

    def frames_for(self, needed_by: KeyPath) -> int:
        return require_fact(self.frames, "frames_per_iteration", needed_by)

    def by_update(self, schedule: Schedule, at: KeyPath, in_frames: bool) -> Schedule:
        """Converts `schedule`, which counts frames or iterations, to one that counts updates."""
        if self.version == 4:
            frames = self.frames_for(at)
            schedule = Strided(schedule, frames if in_frames else 1, self.start // frames + 1)
        updates = require_fact(self.updates, "updates_per_iteration", at)
        return schedule if updates == 1 else PerEpoch(schedule, updates)


class _Algorithm(SharedSection):
    name: str = ""
    lam: Any = None
    num_step_returns: PositiveCount | None = None
    training_frequency: PositiveCount | None = None
    training_start_step: Count | None = None
    training_iter: PositiveCount | None = None
    training_batch_iter: PositiveCount = 1
    training_epoch: PositiveCount = 1
    time_horizon: PositiveCount | None = None
    minibatch_size: PositiveCount = 4


class _Memory(SharedSection):
    name: str = ""
    batch_size: Count = 0


class _Env(SharedSection):
    num_envs: PositiveCount = 1


def read_clock(
    version: int, agent: Mapping[str, Any], agent_at: KeyPath, env: Any, env_at: KeyPath
) -> Clock:
    """The timing of an agent's algorithm in its environment."""
    spec = parse(_Algorithm, agent.get("algorithm") or {}, (*agent_at, "algorithm"))
    envs = parse(_Env, env or {}, env_at).num_envs
    name, steps = spec.name.strip().lower(), spec.training_frequency
    updates = replayed = (spec.training_iter or 1) * spec.training_batch_iter
    if name.startswith("ppo") or spec.time_horizon:
        steps, minibatch = spec.time_horizon or steps, spec.minibatch_size
        # PPO rounds both up to multiples of the number of environments.
        steps = steps and math.ceil(steps / envs) * envs
        minibatch = math.ceil(minibatch / envs) * envs
        updates = spec.training_epoch * max((steps or 0) * envs // minibatch, 1)
    elif spec.lam is None and spec.num_step_returns:
        steps = spec.num_step_returns
    if name in ("sil", "pposil"):  # Self-imitation follows the on-policy updates.
        updates = replayed + (updates if name == "pposil" else 1)

    memory = parse(_Memory, agent.get("memory") or {}, (*agent_at, "memory"))
    episodic = memory.name == "OnPolicyReplay"
    # The batch size is unknown without the environment, and episodes have no fixed length.
    known = steps is not None and env is not None and not (episodic and version == 4)
    frames = steps * envs if steps and known else None
    soft, start = name in SOFT_ACTOR_CRITICS, spec.training_start_step
    if start is None:  # Agents with a replay memory wait until it has one batch.
        start = memory.batch_size if soft or "dqn" in name else 0
    if soft:
        return Clock(version, frames, spec.training_iter or (None if env is None else envs), start)
    return Clock(version, frames, updates, start)
