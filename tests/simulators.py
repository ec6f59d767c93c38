"""An env that starts a process of its own, and a script that steps it in workers. No JAX."""

import ctypes
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

from jaxppo._python_envs import worker_count
from jaxppo._python_envs.worker_pool import WorkerPool


class Simulated(gymnasium.Env):
    """Leaves the exit status of a simulator that it has ended in the file `PID.ended`."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, kind):
        self.kind = kind
        if kind == "forked":
            self.child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[300])
            self.child.start()
        else:
            deaf = "trap '' TERM; " * (kind != "spawned")
            self.child = subprocess.Popen(["sh", "-c", f"{deaf}exec sleep 300"])

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.kind == "stuck":
            Path(f"{os.getpid()}.stuck").touch()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ctypes.PyDLL(None).sleep(300)  # This keeps the interpreter's lock.
        return 0, 0.0, False, False, {}

    def close(self):
        if self.kind in ("spawned", "forked"):
            self.child.terminate()
            status = self.child.wait() if self.kind == "spawned" else self.child.join()
            Path(f"{self.child.pid}.ended").write_text(str(status or self.child.exitcode))


def main(kind, cores):
    worker_count.cores = lambda: int(cores)
    envs = WorkerPool(functools.partial(Simulated, kind), 4, 2)
    envs.reset(range(4))
    print("ready", flush=True)
    sys.stdin.readline()
    envs.step(np.zeros(4, int))
    envs.close()
