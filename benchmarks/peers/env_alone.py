"""A workload's envs with nothing else: plain processes that step them with ready actions."""

import multiprocessing
import time

import gymnasium
import numpy as np

from benchmarks.peers.report import report
from benchmarks.workloads import from_argument


def play(work, count):
    """Returns the time at which each iteration ended."""
    envs, ends = [gymnasium.make(work.env) for _ in range(count)], []
    actions = [envs[0].action_space.sample() for _ in range(work.rollout_steps)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    for _ in range(work.iterations):
        for action in actions:
            for env in envs:
                if any(env.step(action)[2:4]):
                    env.reset()
        ends.append(time.time())
    return ends


if __name__ == "__main__":
    work, setting = from_argument()
    start, shares = time.time(), np.array_split(range(work.envs), setting["processes"])
    with multiprocessing.Pool(len(shares)) as pool:
        ends = pool.starmap(play, [(work, len(share)) for share in shares], chunksize=1)
    report(start, np.max(ends, axis=0).tolist(), ["gymnasium"])
