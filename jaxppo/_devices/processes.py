"""Several processes that run one script. With a single process, all of this does nothing."""

import atexit
import contextlib
import json
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.experimental.compilation_cache import compilation_cache

from jaxppo._devices.launchers import own_gpus
from jaxppo._devices.roll_call import RollCall

_SECONDS_OF_SILENCE = 30
_SMALLEST_MESSAGE = 256

_Value = TypeVar("_Value")

_roll_call: RollCall | None = None
"""Only of a connection that jaxppo made. A script that makes its own also decides how it ends."""


def connect(coordinator: str | None, count: int | None, index: int | None) -> None:
    """Joins the other processes, unless the script or an earlier run already has."""
    if coordinator is not None and not jax.distributed.is_initialized():
        _initialize(coordinator, count, index)
        _start_roll_call()
    has_own_cache = jax.config.values["jax_compilation_cache_dir"]
    if has_own_cache and jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        # In JAX 0.12.1, CPU processes hang in a collective of a program that came from the cache.
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _initialize(coordinator: str, count: int | None, index: int | None) -> None:
    options: dict[str, Any]
    if coordinator == "auto":
        options = {"local_device_ids": own_gpus(os.environ)}
    else:
        is_loopback = coordinator.rpartition(":")[0] in ("localhost", "127.0.0.1", "[::1]")
        options = {
            "coordinator_address": coordinator,
            "coordinator_bind_address": coordinator if is_loopback else None,
            "cluster_detection_method": "deactivate",
        }
    # That service would swallow SIGTERM, which the runner handles.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            num_processes=count,
            process_id=index,
            heartbeat_timeout_seconds=_SECONDS_OF_SILENCE,
            shutdown_timeout_seconds=_SECONDS_OF_SILENCE,
            **options,
        )
    except (ValueError, RuntimeError) as error:
        raise RuntimeError(
            f"coordinator is {coordinator!r}, but the processes could not join: {error} Outside "
            "Slurm, Open MPI or a TPU pod, give 'host:port'. Call train before anything else "
            "uses JAX."
        ) from None


def _start_roll_call() -> None:
    from jax._src.distributed import global_state as state  # No public name gives the store.

    global _roll_call
    if state.num_processes > 1:
        _roll_call = RollCall(
            state.client, state.num_processes, state.process_id, _SECONDS_OF_SILENCE
        )


@atexit.register  # Later than JAX's own shutdown, and so run before it.
def _leave() -> None:
    if _roll_call and jax.distributed.is_initialized():
        _roll_call.leave()


def attending() -> contextlib.AbstractContextManager[None]:
    """For a whole run. Before and after one, a process may work alone for any time."""
    if _roll_call and jax.distributed.is_initialized():
        return _roll_call.attending()
    return contextlib.nullcontext()


def count() -> int:
    return jax.process_count() if jax.distributed.is_initialized() else 1


def is_first() -> bool:
    return count() == 1 or jax.process_index() == 0


def own_share(rows: int) -> slice:
    index = jax.process_index()
    return slice(rows * index // count(), rows * (index + 1) // count())


def gather(value: _Value) -> list[_Value]:
    """Returns every process's value, which must be plain JSON data. All wait for the last."""
    if count() == 1:
        return [value]
    message = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(message))).max())
    # Few sizes, because each is compiled.
    size = max(_SMALLEST_MESSAGE, 1 << longest.bit_length())
    rows = multihost_utils.process_allgather(np.frombuffer(message.ljust(size), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def sharing_failures() -> Iterator[None]:
    """For work that each process does alone. If one fails in it, all raise, and none waits."""
    try:
        yield
    except BaseException as error:  # An env may call sys.exit.
        gather(f"{type(error).__name__}: {error}")
        raise
    for index, failure in enumerate(gather("")):
        if failure:
            raise RuntimeError(f"Process {index} failed with {failure}")


def by_first(function: Callable[[], _Value]) -> _Value:
    """Calls a function in the first process alone, and gives its JSON result to all."""
    with sharing_failures():
        result: Any = function() if is_first() else None
    return gather(result)[0]


def is_loss_of_a_process(error: BaseException) -> bool:
    return count() > 1 and any(word in str(error) for word in ("Gloo", "NCCL", "UNAVAILABLE"))


@contextlib.contextmanager
def naming_a_lost_process() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error)
        if is_loss_of_a_process(error):
            raise RuntimeError(
                "Another process of this run has died or cannot be reached. Start all of them "
                f"again to resume from the last checkpoint. ({cause.splitlines()[0][:200]})"
            ) from error
        raise
