"""Gymnasium envs shared among worker processes.

`AsyncVectorEnv` needs a process for each env, and either forks, which is unsafe once JAX has
threads, or runs the user's script again. These workers are fresh interpreters with several envs
each, and they exit when their pipe closes, however the parent ended.
"""

import contextlib
import hashlib
import os
import pickle
import random
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from typing import IO, Any

import cloudpickle
import gymnasium
import numpy as np

from jaxppo._python_envs import infos, spaces
from jaxppo._python_envs.batch import EnvList, PythonEnvs, View
from jaxppo._python_envs.episodes import Outcome
from jaxppo._python_envs.faults import MISSING_MASK, EnvFault, explain

_SECONDS_AWAKE = 0.002
# JAX and TensorFlow each claim most of a card on first use. CUDA_VISIBLE_DEVICES stays as it is,
# because envs that render with EGL choose their card by it.
_OFF_THE_ACCELERATOR = {
    "JAX_PLATFORMS": "cpu",
    "JAX_PLATFORM_NAME": "cpu",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # For an env that sets JAX's platform itself.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


class WorkerPool(PythonEnvs):
    def __init__(self, make: Callable[[], gymnasium.Env], count: int, workers: int) -> None:
        self.count = count
        self.description = f"Gymnasium, in {workers} worker process{'es' * (workers > 1)}"
        self._shares = np.array_split(np.arange(count), workers)
        self._sizes = list(map(len, self._shares))
        try:
            recipe = cloudpickle.dumps(make)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(f"The env cannot go to workers ({error}); use workers=0.") from error
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | _OFF_THE_ACCELERATOR
        environment["PYTHONPATH"] = os.pathsep.join(p or "." for p in sys.path)
        self._workers: list[Any] = [
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
            for _ in self._shares
        ]
        try:
            seed = _global_seed()
            replies = self._ask([(recipe, len(x), [seed, int(x[0])]) for x in self._shares])
        except BaseException:
            self.close()
            raise
        self.observation_space, self.action_space, self.name, self.details = replies[0]

    def reset(self, seeds: Sequence[int]) -> View:
        replies = self._ask([("reset", [seeds[i] for i in share]) for share in self._shares])
        self.unknown_keys = replies[0][1]
        return _join([view for view, _ in replies])

    def step(self, actions: Any) -> tuple[View, Outcome]:
        space = self.action_space
        replies = self._ask([("step", spaces.take(space, actions, x)) for x in self._shares])
        view, arrays = _join([(view, outcome[:5]) for view, outcome in replies])
        endings = {
            int(share[row]): ending
            for share, (_, outcome) in zip(self._shares, replies, strict=True)
            for row, ending in outcome.endings.items()
        }
        info = infos.joined([outcome.info for _, outcome in replies], self._sizes)
        return view, Outcome._make([*arrays, endings, info])

    def close(self) -> None:
        for worker in self._workers:
            with contextlib.suppress(BrokenPipeError):
                worker.stdin.close()
            worker.stdout.close()
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(timeout=3)
            worker.kill()
            worker.wait()

    def gather_info(self, names: Collection[str] | None) -> None:
        self._reach("gather_info", names)

    def get(self, name: str) -> list[Any]:
        return self._reach("get", name)

    def set(self, name: str, value: Any) -> None:
        self._reach("set", name, value)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        return self._reach("call", name, *args, **kwargs)

    def _reach(self, method: str, name: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Request and replies travel as bytes, so that one that cannot be read jams no pipe."""
        try:
            request = cloudpickle.dumps((method, name, args, kwargs))
        except Exception as error:
            raise TypeError(f"What {name!r} is given cannot go to workers: {error}") from error
        results: list[Any] = []
        for reply in self._ask([("reach", request)] * len(self._workers)):
            result = pickle.loads(reply)
            if isinstance(result, Exception):
                raise result
            results += result or []
        return results

    def _ask(self, requests: Sequence[Any]) -> list[Any]:
        replies = []
        try:
            for worker, request in zip(self._workers, requests, strict=True):
                _send(worker.stdin, request)
            for worker in self._workers:
                replies.append(pickle.load(worker.stdout))
                if isinstance(replies[-1], Exception):
                    raise replies[-1]
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RuntimeError(f"An env worker died with exit code {worker.wait()}.") from None
        return replies


def _join(parts: Sequence[Any]) -> Any:
    first = parts[0]
    if any((part is None) != (first is None) for part in parts):
        raise EnvFault(MISSING_MASK)
    if isinstance(first, dict):
        return {key: _join([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(_join, zip(*parts, strict=True)))
    if first is not None and len(shapes := {part.shape[1:] for part in parts}) > 1:
        raise EnvFault(f"observations or masks have the shapes {sorted(shapes)}; give one shape.")
    return None if first is None else np.concatenate(parts)


def _global_seed() -> int:
    """Follows from the script's global generators, and draws from neither."""
    states = pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))
    return int.from_bytes(hashlib.sha256(states).digest())


def _seed_globals(entropy: Sequence[int]) -> None:
    """For envs that draw from a global generator, which a new process seeds from the system."""
    python, numpy, torch = np.random.SeedSequence(entropy).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(torch)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    recipe, count, entropy = pickle.load(requests)
    make = pickle.loads(recipe)
    _seed_globals(entropy)
    with contextlib.closing(EnvList(make, count)) as envs:
        _send(replies, (envs.observation_space, envs.action_space, envs.name, envs.details))
        while requests.peek(1):  # type: ignore[attr-defined]
            method, argument = pickle.load(requests)
            try:
                if method == "reset":
                    _seed_globals(argument)
                    _send(replies, (envs.reset(argument), envs.unknown_keys))
                elif method == "reach":
                    _send(replies, _reach(envs, argument))
                else:
                    _send(replies, envs.step(argument))
            except Exception as error:
                explain(error)
                raise
            _stay_awake(requests)


def _reach(envs: EnvList, request: bytes) -> bytes:
    """Returns the results of one of the envs' methods, or the error, after which work goes on."""
    try:
        method, name, args, kwargs = pickle.loads(request)
        results = getattr(envs, method)(name, *args, **kwargs)
        try:
            return cloudpickle.dumps(results)
        except Exception as error:
            raise TypeError(f"What {name!r} gave cannot leave its worker: {error}") from None
    except Exception as error:
        error.add_note(f"In an env worker:\n{traceback.format_exc()}")
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            pickle.loads(reply := cloudpickle.dumps(error))
            return reply
        return pickle.dumps(_failure(error))


def _failure(error: Exception) -> RuntimeError:
    report = RuntimeError(f"An env worker failed with {type(error).__name__}: {error}")
    report.add_note(traceback.format_exc())
    return report


def _stay_awake(requests: IO[bytes]) -> None:
    """Polls briefly for the next request: waking an idle core takes as long as several steps."""
    end = time.monotonic() + _SECONDS_AWAKE * (os.name == "posix")
    while time.monotonic() < end and not select.select([requests], [], [], 0)[0]:
        os.sched_yield()


def _exit_with_parent(parent: int) -> None:
    """For an env that is stuck in a step, and so would never see the pipe close."""
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(1)  # Any other env now has time to close.
    os._exit(1)


def _main() -> None:
    # Signals to the whole process group are for the parent, which needs us until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an env prints must not land among the replies.
    try:
        _serve(sys.stdin.buffer, replies)
    except Exception as error:
        report = error if isinstance(error, EnvFault) else _failure(error)
        with contextlib.suppress(BrokenPipeError), replies:
            _send(replies, report)


if __name__ == "__main__":
    _main()
