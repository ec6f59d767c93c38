"""The programs that `train` has for a language model, as XLA builds them for H100s."""

import contextlib
import functools
import math
from typing import Any, NamedTuple
from unittest import mock

import h100
import hlo
import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends import attention as _attention
from jaxppo._backends import backend
from jaxppo._devices import sharding
from jaxppo.lm.models import classifier
from jaxppo.lm.models import sampler as _sampler
from jaxppo.lm.models.completions import Rows
from jaxppo.lm.stages.collector import for_sampling
from jaxppo.run import compilation
from jaxppo.types import Variables

# These spare work on the kernels' machine code, after all buffers are placed.
_QUICK = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
_BLOCK = 128


class Programs(NamedTuple):
    generation: Any
    scoring: Any
    update: Any
    state_bytes: int
    """Weights, optimiser and frozen weights. A program counts only those that it reads."""
    variables: Any

    def bytes_needed(self, program):
        arguments = program.memory_analysis().argument_size_in_bytes
        return max(self.state_bytes, arguments) + h100.bytes_needed(program) - arguments

    @property
    def peak(self):
        return max(map(self.bytes_needed, (self.generation, self.scoring, self.update)))


@contextlib.contextmanager
def attention(*, fused):
    """Without a card, only JAX's check of the version wants the cuDNN library."""
    jax.clear_caches()  # The choice is no part of a trace's key.
    version = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with (
        mock.patch.object(_attention, "has_cudnn_attention", return_value=fused),
        mock.patch(version, return_value=91_200),
    ):
        yield


def programs(config, *, fused=True):
    with lowered(config, fused=fused) as (*three, held, variables):
        return Programs(*map(compiled, three), held, variables)


def compiled(program):
    return program.compile(_QUICK)


@contextlib.contextmanager
def lowered(config, *, fused=True):
    """The `Programs`, before they are compiled."""
    with attention(fused=fused), h100.machine(config.devices), config.build() as task:
        state, frozen = h100.first_state(task)
        variables, by_row = state.learner.variables(frozen), sharding.by_row(task.mesh)
        rollout, sampler = (
            h100.placed(task.hooks.footprint.shapes(task).trajectory, by_row),
            task.collector.sampler,
        )
        context = {name: rollout.context[name] for name in ("tokens", "mask")}
        inputs = for_sampling(variables), context
        rows = rollout.action.update(shape=(task.rows,))
        generation = _lower(_sampler.complete, sampler.settings, *inputs, rows, state.key)
        done = h100.placed(generation.out_info[0], by_row)
        scoring = sampler.scoring(True).lower(*inputs, done)
        update = compilation.main_program(task, state, None).lower(state, rollout, frozen)
        held = sum(
            math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
            for x in jax.tree.leaves((state, frozen))
        )
        yield Programs(generation, scoring, update, held, variables)


def _lower(function, *arguments):
    return _sampler.jitted.__wrapped__(function).lower(*arguments)


def stage_update(config):
    """The one program that trains in a supervised stage."""
    with attention(fused=True), h100.machine(config.devices), config.build() as task:
        state, frozen = h100.first_state(task)
        rows = h100.placed(task.collector.trajectory_shapes(), sharding.by_row(task.mesh))
        return (
            compilation.main_program(task, state, None).lower(state, rows, frozen).compile(_QUICK)
        )


def reward_program(config):
    """The classifier of a run whose reward is one model."""
    with attention(fused=True), h100.machine(config.devices), config.build() as task:
        (judge,) = task.collector.scorer.models.values()
        weights = h100.placed(judge.shapes, sharding.by_parameter(judge.shapes, task.mesh))
        texts = classifier.Texts(*[jax.ShapeDtypeStruct(judge.batch_shape, "int32")] * 4)
        return classifier.classify.lower(judge.model, weights, texts).compile(_QUICK)


def attention_calls(program):
    calls = (x for x in hlo.operations(program) if x.kind == "custom-call")
    return [x for x in calls if 'custom_call_target="__cudnn$fmha' in x.line]


def decoding_loops(generation):
    """The operations of each. In a prefill, attention lies in a loop of known length instead."""
    names = {x.bodies[-1] for x in attention_calls(generation) if x.loops[-1:] == (None,)}
    operations = hlo.operations(generation)
    return [[x for x in operations if name in x.bodies] for name in sorted(names)]


class Pairs(NamedTuple):
    """Of a query and a key, for one head of one layer."""

    needed: int
    """With a prompt that rows share counted once."""
    apart: int
    """What the rows would need each on its own."""
    scored: int
    """By the lengths that the kernel is given."""
    in_blocks: int
    """If the kernel computes the whole of each block that holds a row's pair."""
    idle: int
    """What it adds if an empty row, which is given one token, takes a block too."""


def attention_pairs(config, prompts, completions):
    """In the update, for rows of so many tokens. A group's rows have one prompt."""
    group = getattr(config, "group_size", 1)
    with backend.as_accelerator(), config.build() as task:
        shapes = task.hooks.footprint.shapes(task).trajectory
        before, after = shapes.context["mask"].shape[1], shapes.mask.shape[1]
        starts, ends = prompts[:, None], (prompts + completions)[:, None]
        draw = functools.partial(np.random.default_rng(0).integers, 1, 1000)
        opening = draw((len(prompts) // group, before)).repeat(group, axis=0)
        columns = np.arange(after) + (before if before < prompts.max() else starts)
        context = {"tokens": opening, "mask": np.arange(before)[::-1] < starts}
        context["completion_mask"] = columns < ends
        rows = Rows(context, draw(shapes.mask.shape), (columns >= starts) & (columns < ends))

        def add(total, micro_batch):
            buckets = micro_batch.inputs.view.buckets
            lengths = jnp.concatenate([(x.slots >= 0).sum(axis=1) for x in buckets])
            blocks = _causal(-(-lengths // _BLOCK))
            return total + jnp.stack([_causal(lengths.clip(1)), blocks, (lengths == 0).sum()])

        def count(rows):
            packed = task.learner.policy.pack(Variables({}), rows)
            return packed.fold(add, jax.ShapeDtypeStruct((3,), "int32"))

        scored, *blocks = jax.jit(count)(rows).tolist()
    # A row's last token is no input, and the one before a completion has a slot in each row.
    apart, shared = _causal(prompts + completions - 1), _causal(prompts[::group] - 1)
    needed = apart - (group - 1) * shared
    return Pairs(int(needed), int(apart), scored, *(x * _BLOCK**2 for x in blocks))


def _causal(lengths):
    return (lengths * (lengths + 1) // 2).sum()
