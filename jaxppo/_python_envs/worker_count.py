"""Chooses the number of env workers, from the time of a step and the cores that are free."""

import contextlib
import copy
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.spaces import Box, MultiBinary

from jaxppo._python_envs import spaces
from jaxppo._python_envs.batch import PolicyInput, PythonEnvs
from jaxppo._python_envs.generators import OwnGenerators

_MOST_STEPS, _MOST_SECONDS = 200, 0.2
# As timed with one worker on an EPYC. A list's own work at each step is not shared out.
_SECONDS_OF_A_LIST, _SECONDS_OF_A_POOL, _SECONDS_PER_WORKER = 10e-6, 50e-6, 25e-6
# Workers start while the run compiles, and slow that a little.
_SECONDS_TO_START = 0.1


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # A container's quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count or 1, math.ceil(quota / period))
    return count or 1


def measured(make: Callable[[], Any], probe: PythonEnvs, count: int, steps: int) -> int:
    """Times `probe`, a batch of one env, and returns the workers for `count` envs of `steps`."""
    try:
        cloudpickle.dumps(make)
    except Exception:
        return 0
    with OwnGenerators():
        return fastest(_seconds_per_step(probe), count, steps, cores())


def fastest(seconds: float, count: int, steps: int, cores: int) -> int:
    def duration(workers: int) -> float:
        step = math.ceil(count / (workers + 1)) * seconds
        if not workers:
            return steps * step
        return _SECONDS_TO_START + steps * (
            step + _SECONDS_OF_A_POOL + workers * _SECONDS_PER_WORKER
        )

    return min(range(min(count, cores)), key=duration)


def _seconds_per_step(envs: PythonEnvs) -> float:
    times: list[float] = []
    space = copy.deepcopy(envs.action_space)
    space.seed(0)
    # An env may refuse a random action. If it is at fault, the run itself will say how.
    with contextlib.suppress(Exception):
        view = envs.reset([0] * envs.count)
        while len(times) < _MOST_STEPS and sum(times[1:]) < _MOST_SECONDS:
            actions = [_allowed_sample(space, mask) for mask in _masks(envs, view)]
            batch, start = spaces.stack(space, actions), time.perf_counter()
            view, _ = envs.step(batch)
            times.append(time.perf_counter() - start)
    # The first step may load or compile something.
    return max(float(np.mean(times[1:] or times or [0])) - _SECONDS_OF_A_LIST, 0)


def _masks(envs: PythonEnvs, view: PolicyInput) -> Any:
    masks = view.action_mask
    if masks is None and isinstance(view.observation, dict):
        masks = view.observation.get(spaces.MASK_KEY)
    return masks.reshape(envs.count, -1) if isinstance(masks, np.ndarray) else [None] * envs.count


def _allowed_sample(space: Any, mask: np.ndarray | None) -> Any:
    if mask is None:
        return space.sample()
    flags = iter(mask.astype(np.int8))

    def sample(leaf: Any) -> Any:
        if isinstance(leaf, Box):
            return leaf.sample()
        if isinstance(leaf, MultiBinary):
            bits = np.fromiter(flags, np.int8, spaces.mask_size(leaf))
            return leaf.sample() * bits.reshape(leaf.shape)
        sizes = np.ravel(spaces.choice_counts(leaf))
        allowed = [np.flatnonzero(np.fromiter(flags, np.int8, n)) for n in sizes]
        return np.reshape([leaf.np_random.choice(x) for x in allowed], leaf.shape) + leaf.start

    return spaces.map_leaves(sample, space)
