"""Times other libraries on the control workloads, and Atari with no policy."""

import dataclasses
import time

import numpy as np

from benchmarks.accelerator import findings, sizes


def sb3(workload):
    """Reports the fastest of its settings, each of which gets a part of the iterations."""
    import torch

    from benchmarks.accelerator import torch_tools
    from benchmarks.peers.sb3 import train

    work, device = sizes.of(workload), torch_tools.open_device().type
    # It steps its envs one by one, so with thousands an iteration takes many seconds.
    work = dataclasses.replace(work, iterations=max(work.iterations // 4, 2) if work.prefix else 2)
    threads, tried = torch.get_num_threads(), []

    def attempt(**setting):
        start, ends, _ = train(work, setting)
        tried.append(([end - start for end in ends], setting))

    def fastest():
        return max(tried, key=lambda x: findings.steady_speed(x[0], work.steps))

    findings.wait_for_turn()
    attempt(device=device, torch_threads=1)
    if work.prefix:
        for count in {1, threads} - ({1} if device == "cpu" else set()):
            attempt(device="cpu", torch_threads=count)
        attempt(**fastest()[1], subprocesses=True)
    ends, setting = fastest()
    note = ", ".join(f"{name}={value}" for name, value in setting.items())
    note += f"; the best of {len(tried)} settings" * (len(tried) > 1)
    findings.timing(ends, ends[-1], work.steps, note=note)


def rejax(workload):
    from benchmarks.peers.rejax_ppo import train

    work = sizes.of(workload)
    start, ends = train(work, work.members if work.members > 1 else None, findings.wait_for_turn)
    findings.timing(ends - start, ends[-1] - start, work.steps * work.members, note="no logs")


def ale(workload):
    """The vector env that jaxppo steps, with its own threads, on random actions."""
    from ale_py.vector_env import AtariVectorEnv

    work, ends = sizes.of(workload), []
    envs = AtariVectorEnv(work.env.lower(), work.envs, reward_clipping=False)
    envs.reset(seed=work.seed)
    shape = work.iterations, work.rollout_steps, work.envs
    rollouts = np.random.default_rng(work.seed).integers(envs.single_action_space.n, size=shape)
    findings.wait_for_turn()
    start = time.perf_counter()
    for rollout in rollouts:
        for actions in rollout:
            envs.step(actions)
        ends.append(time.perf_counter() - start)
    findings.timing(ends, ends[-1], work.steps, note="no policy")
