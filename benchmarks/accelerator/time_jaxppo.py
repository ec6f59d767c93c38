"""Times jaxppo through `train` and `sweep`, with their logs on as usual.

Each stage records its timing first, and only then profiles some more work.
"""

import collections
import contextlib
import dataclasses
import importlib
import time
import types
from unittest import mock

import jax
import numpy as np

from benchmarks.accelerator import expect, findings, kernels, models, sizes
from benchmarks.peers import ours
from jaxppo import sweep, train
from jaxppo._tools.sweeps.lockstep import _Pool
from jaxppo._tools.sweeps.stack import Stack
from jaxppo.run import PackedRuns
from jaxppo.run.journal import Journal


def control(workload):
    work = sizes.of(workload)
    config = ours.control(work).replace(devices=1, quiet=True)
    start = _clock()
    with _spans(Journal, "_count") as logs:
        result = train(config)
    whole, history = time.perf_counter() - start, result.history
    ends = history["time/seconds"] - history["time/seconds"][0] + logs[0].begin - start
    findings.timing(ends, whole, work.steps, history["episode/return"][-1])
    expect.trained(result)
    with kernels.recorded():
        train(config.replace(total_steps=min(work.iterations, 20) * work.steps, run_dir="traced"))


def seeds(workload):
    work = sizes.of(workload)
    config = ours.control(work).replace(devices=1, quiet=True)
    start = _clock()
    with (
        _spans(_Pool, "_train_chunk") as chunks,
        _spans(Stack, "advance", keep=True) as calls,
        _spans(PackedRuns, "_save") as saves,
    ):
        members = sweep(config, {"seed": range(work.members)}, folders=False)
    whole = time.perf_counter() - start
    # From each chunk's second call on. The first is one iteration, and loads the program.
    steady = [
        chunk._replace(begin=[call for call in calls if call.begin > chunk.begin][1].begin)
        for chunk in chunks
    ]
    seconds = _within(steady, steady) - _within(saves, steady)
    ends = calls[0].end - start + np.arange(work.iterations) * seconds / (work.iterations - 1)
    last = np.nanmean([member.history["episode/return"][-1] for member in members])
    logging = 1 - _within(calls, steady) / seconds
    note = f"{len(chunks)} x {work.members // len(chunks):,} seeds; logs take {logging:.0%}"
    findings.timing(ends, whole, work.steps * work.members, last, note)
    expect.trained(*members)
    stack, counts = calls[-1].arguments
    with kernels.recorded():
        stack.advance([1] * len(counts))


_Span = collections.namedtuple("_Span", "begin end arguments")


@contextlib.contextmanager
def _spans(owner, name, keep=False):
    """Lists when each call of a method began and ended. A sweep's own times are too coarse."""
    spans, method = [], getattr(owner, name)

    def timed(*arguments):
        begin = time.perf_counter()
        result = method(*arguments)
        spans.append(_Span(begin, time.perf_counter(), arguments * keep))
        return result

    with mock.patch.object(owner, name, timed):
        yield spans


def _within(spans, windows):
    return sum(x.end - x.begin for x in spans if any(w.begin <= x.begin < w.end for w in windows))


class _Timed(BaseException):
    """Leaves `train` without the last checkpoint, whose gigabytes no peer writes."""


def grpo(workload):
    from benchmarks.accelerator.check_language import grpo_config

    work = sizes.of(workload)
    config = grpo_config(dataclasses.replace(work, iterations=work.iterations + 2))

    def report(ends, steps, history):
        findings.timing(ends, ends[-1], steps, history["episode/return"][-1])
        expect.trained(types.SimpleNamespace(history=history), dtype=config.dtype)

    _time_language(config, work.iterations, report)


def sft(workload):
    from jaxppo import lm

    work = sizes.of(workload)
    config = lm.SFTConfig(
        model=models.shared(work.shape),
        data=models.examples(work),
        batch_size=work.rows,
        passes=work.iterations + 2,
        max_length=work.longest,
        learning_rate=work.learning_rate,
        dtype="bfloat16",
        devices=1,
        run_dir="run",
        quiet=True,
    )

    def report(ends, steps, history):
        findings.timing(ends, ends[-1], [work.steps] * len(ends))
        whole, detail = set(steps) == {work.trained_tokens}, f"{min(steps):,} tokens"
        first, *_, last = history["loss/total"]
        findings.check("it trains on three quarters of each row", whole, detail)
        findings.check("the loss falls", last < first, f"{first:.3g} to {last:.3g}")

    _time_language(config, work.iterations, report)


def _time_language(config, iterations, report):
    """Reports after `iterations`, profiles one more, and leaves: `config` must have two more."""
    ends, totals, rows = [], [0], []

    def after_iteration(progress):
        if progress.iteration > iterations:
            raise _Timed
        ends.append(time.perf_counter() - start)
        totals.append(progress.steps)
        rows.append(progress.metrics)
        if progress.iteration == iterations:
            names = set().union(*rows)
            history = {name: np.array([row.get(name, np.nan) for row in rows]) for name in names}
            report(ends, np.diff(totals).tolist(), history)
            profile.enter_context(kernels.recorded())

    config = config.replace(callbacks=[after_iteration], checkpoint_every=iterations + 2)
    with contextlib.ExitStack() as profile, contextlib.suppress(_Timed):
        start = _clock()
        train(config)


def _clock():
    """No side's time includes opening the card. A run would import its logger in mid-flight."""
    jax.devices()
    importlib.import_module("jaxppo.run.tensorboard_logger")
    return time.perf_counter()
