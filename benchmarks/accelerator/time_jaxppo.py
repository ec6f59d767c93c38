"""Times jaxppo through `train` and `sweep`, with their logs on as usual."""

import contextlib
import importlib
import resource
import time
import types
from unittest import mock

import jax
import numpy as np

from benchmarks.accelerator import expect, findings, sizes
from benchmarks.peers import ours
from jaxppo import sweep, train
from jaxppo._sweeps.lockstep import _Pool
from jaxppo._sweeps.stack import Stack
from jaxppo.run.bookkeeping import Run


def control(workload):
    work = sizes.of(workload)
    config = ours.control(work).replace(devices=1, quiet=True)
    start = _clock()
    result = train(config)
    whole, history = time.perf_counter() - start, result.history
    findings.timing(history["time/seconds"], whole, work.steps, history["episode/return"][-1])
    expect.trained(result)


def seeds(workload):
    work = sizes.of(workload)
    config = ours.control(work).replace(devices=1, quiet=True)
    # Each member that is training holds files open, and the usual soft limit is only 1,024.
    with contextlib.suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    start = _clock()
    with (
        _spans(_Pool, "_train_chunk") as chunks,
        _spans(Stack, "advance") as calls,
        _spans(Run, "_save") as saves,
    ):
        members = sweep(config, {"seed": range(work.members)})
    whole = time.perf_counter() - start
    # From each chunk's second call on: after the first, its members make their folders.
    steady = [([call for call in calls if call[0] > begin][1][0], end) for begin, end in chunks]
    seconds = _within(steady, steady) - _within(saves, steady)
    ends = np.arange(work.iterations) * seconds / (work.iterations - 1)
    last = np.nanmean([member.history["episode/return"][-1] for member in members])
    logging = 1 - _within(calls, steady) / seconds
    note = f"{len(chunks)} x {work.members // len(chunks):,} seeds; logs take {logging:.0%}"
    findings.timing(ends, whole, work.steps * work.members, last, note)
    expect.trained(*members)


@contextlib.contextmanager
def _spans(owner, name):
    """Lists when each call of a method began and ended. A sweep's own times are too coarse."""
    spans, method = [], getattr(owner, name)

    def timed(*arguments):
        begin = time.perf_counter()
        result = method(*arguments)
        spans.append((begin, time.perf_counter()))
        return result

    with mock.patch.object(owner, name, timed):
        yield spans


def _within(spans, windows):
    return sum(end - begin for begin, end in spans if any(a <= begin < b for a, b in windows))


class _Timed(BaseException):
    """Leaves `train` without the last checkpoint, whose gigabytes no peer writes."""


def grpo(workload):
    from benchmarks.accelerator.check_language import grpo_config

    work, ends, rows = sizes.of(workload), [], []

    def note_the_time(progress):
        ends.append(time.perf_counter())
        rows.append(progress.metrics)
        if progress.iteration == work.iterations:
            raise _Timed

    config = grpo_config(work, callbacks=[note_the_time], checkpoint_every=work.iterations)
    start = _clock()
    with contextlib.suppress(_Timed):
        train(config)
    findings.timing(ends, ends[-1] - start, work.steps, rows[-1]["episode/return"])
    history = {name: [row.get(name, np.nan) for row in rows] for name in set().union(*rows)}
    expect.trained(types.SimpleNamespace(history=history), dtype=config.dtype)


def _clock():
    """No side's time includes opening the card. A run would import its logger in mid-flight."""
    jax.devices()
    importlib.import_module("jaxppo.run.tensorboard_logger")
    return time.perf_counter()
