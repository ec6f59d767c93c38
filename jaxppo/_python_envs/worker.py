"""An env worker: a process that steps its share of the envs on request.

`AsyncVectorEnv` needs a process for each env, and either forks, which is unsafe once JAX has
threads, or runs the user's script again. A worker is a fresh interpreter with several envs, and
exits when it is told to or its pipe closes. Messages go through pipes, which also wake
the other side and tell of its death. A step's arrays go through shared memory.
"""

import contextlib
import os
import pickle
import select
import signal
import time
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any

import cloudpickle
import numpy as np

from jaxppo._python_envs import spaces
from jaxppo._python_envs.batch import PolicyInput, PythonEnvs
from jaxppo._python_envs.faults import EnvFault
from jaxppo._python_envs.generators import seed_globals
from jaxppo._python_envs.mailbox import Mailbox
from jaxppo._python_envs.making import local_envs

_SECONDS_AWAKE = 0.005
_SHARED_ATTRIBUTES = (
    "observation_space",
    "action_space",
    "name",
    "declared",
    "agent_spec",
    "library",
)


def send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def waiter(pipe: Any) -> Callable[[], None]:
    """Gives a function that polls briefly: waking an idle core takes as long as several steps."""
    if os.name != "posix":
        return lambda: None
    watched = select.poll()
    watched.register(pipe, select.POLLIN)

    def stay_awake() -> None:
        end = time.monotonic() + _SECONDS_AWAKE
        while not watched.poll(0) and time.monotonic() < end:
            os.sched_yield()

    return stay_awake


def attributes(envs: PythonEnvs) -> dict[str, Any]:
    return {name: getattr(envs, name) for name in _SHARED_ATTRIBUTES}


def batches_of(envs: PythonEnvs) -> list[PythonEnvs]:
    """Returns a share and its halves. A request names one of these by its index."""
    return [envs, *(half.envs for half in envs.halves() or ())]


def reset(envs: PythonEnvs, seeds: Sequence[int]) -> tuple[PolicyInput, Sequence[str], Any]:
    seed_globals(seeds)
    return envs.reset(seeds), envs.unknown_keys, envs.resetting


def step(envs: PythonEnvs, actions: Sequence[np.ndarray]) -> tuple[list[np.ndarray], tuple]:
    """Returns the step's arrays, and the rest. Next observations come only after an end."""
    view, outcome = envs.step(spaces.nested(envs.action_space, actions))
    space, ended = envs.observation_space, outcome.next_observation is not view.observation
    arrays = [*outcome[1:5], *spaces.flat(space, view.observation)]
    if masked := view.action_mask is not None:
        arrays.append(view.action_mask)
    if absent := envs.resetting is not False:
        arrays.append(envs.resetting)
    if ended:
        arrays += spaces.flat(space, outcome.next_observation)
    return arrays, (masked, absent, outcome.endings, outcome.info)


def failure(error: BaseException) -> Exception:
    """Returns what the main process raises for the error that is being handled."""
    if isinstance(error, EnvFault):
        return error
    report = RuntimeError(f"An env worker failed with {type(error).__name__}: {error}")
    report.add_note(traceback.format_exc())
    return report


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    pickled_make, count, grouping, entropy, file = pickle.load(requests)
    make, mailbox, stay_awake = pickle.loads(pickled_make), Mailbox(file), waiter(requests)
    seed_globals(entropy)
    with contextlib.closing(local_envs(make, count, grouping)) as envs:
        send(replies, attributes(envs))
        batches = batches_of(envs)
        while requests.peek(1):  # type: ignore[attr-defined]
            method, batch, argument = pickle.load(requests)
            if method == "close":
                return
            if method == "step":
                arrays, rest = step(batches[batch], [x.copy() for x in mailbox.take(argument)])
                send(replies, (mailbox.put(arrays), rest))
            elif method == "reset":
                send(replies, reset(batches[batch], argument))
            else:
                send(replies, _call_method(batches[batch], argument))
            stay_awake()


def _call_method(envs: PythonEnvs, request: bytes) -> bytes:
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
        return pickle.dumps(failure(error))


def _outlast_signals() -> None:
    """Survives a signal to all of a job's processes: the run needs its envs until it has saved.

    What an env starts must still answer to `terminate`. It would inherit an ignored signal, but a
    handler only through a bare fork, as in `multiprocessing`.
    """
    usual: dict[int, Any] = {
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
    }
    masks = []

    def go_on(*_: Any) -> None: ...

    def hold() -> None:
        """Blocks the signals, which a child would lose until its handlers are restored."""
        masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, usual))

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop())

    def restore() -> None:
        for number, handler in usual.items():
            if signal.getsignal(number) is go_on:
                signal.signal(number, handler)
        release()

    for number in usual:
        signal.signal(number, go_on)
        if os.name == "posix":
            signal.siginterrupt(number, False)
    if os.name == "posix":
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)


def _private_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Moves the pipes off stdin and stdout, which an env or its child processes may use."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(2, 1)
    if os.name == "posix":  # A fork that held the pipe open would hide this process's death.
        number = replies.fileno()
        os.register_at_fork(after_in_child=lambda: os.dup2(nothing, number, inheritable=False))
    return requests, replies


def main() -> None:
    _outlast_signals()
    requests, replies = _private_pipes()
    try:
        _serve(requests, replies)
    except Exception as error:
        with contextlib.suppress(BrokenPipeError), replies:
            send(replies, failure(error))
