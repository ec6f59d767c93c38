"""What an RLHF run's generation, scoring and update hold on a GPU."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxppo._devices import sharding
from jaxppo.lm.models import Architecture, Sampler, cache, slots
from jaxppo.lm.stages import pass_memory
from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.settings import RLHFSettings
from jaxppo.task import Need, Shapes

_LENGTHS = "max_prompt_tokens or max_new_tokens"


class Job(NamedTuple):
    """One call of the sampler."""

    rows: int
    group_size: int
    prompt_tokens: int
    """Of the longest prompt, as it is padded."""

    def layout(self, sampler: Sampler) -> slots.Layout:
        devices = sampler.mesh.size if sampler.mesh else 1
        rows = dataclasses.replace(sampler, group_size=self.group_size).rows_per_call(self.rows)
        return slots.Layout.of(rows // devices, sampler.batch_size // devices, self.group_size)


def cache_bytes(sampler: Sampler, jobs: Sequence[Job]) -> int:
    return max(_cache(sampler, job) for job in jobs)


def needs(
    config: RLHFSettings, collector: RLHFCollector, jobs: Sequence[Job], shapes: Shapes
) -> dict[str, Need]:
    """Estimates each phase's memory. The first job is a rollout, and any other an evaluation."""
    sampler, mesh = collector.sampler, collector.mesh
    policy, new, shards = sampler.policy, sampler.max_new_tokens, mesh.shape[sharding.MODEL]
    trained = sharding.bytes_per_device(shapes.variables.params, mesh)
    advice = functools.partial(pass_memory.micro_batch_advice, policy, fields=_LENGTHS)

    def scoring(job: Job) -> Need:
        length = job.prompt_tokens + new - 1
        passes = pass_memory.packed_passes(policy, job.layout(sampler).rows, length, new, shards)
        if not sampler.scores_again:  # Only the reference is read, so the actor is not cast.
            passes[0] = dataclasses.replace(passes[0], trained=False)
        return pass_memory.scoring(policy, passes, trained, advice(length, backwards=False))

    def update(length: int, scored: int) -> Need:
        rows = config.batch_size // (mesh.size * config.minibatches)
        passes = pass_memory.packed_passes(policy, rows, length, scored, shards)
        ways = advice(length, backwards=True)
        return pass_memory.update(policy, passes, trained, mesh.size, ways)

    learning = update(jobs[0].prompt_tokens + new - 1, new)
    if (supervised := collector.supervised) is not None:
        learning = max(learning, update(supervised.longest, supervised.longest), key=_size)
        # Its gradient lies beside the other terms'.
        learning = learning._replace(scratch=learning.scratch + trained)
    phases = {
        "generation": max((_generation(sampler, x, shards, trained) for x in jobs), key=_size),
        "scoring": max(map(scoring, jobs), key=_size),
        "the update": learning,
    }
    if reward_models := collector.reward_models:
        most = max(_reward_pass(x.model, *x.batch_shape, mesh) for x in reward_models)
        phases["the reward"] = Need(0, most, "lower RewardModel.batch_size or max_length")
    return phases


def _size(need: Need) -> int:
    return need.held + need.scratch


def _cache(sampler: Sampler, job: Job) -> int:
    model = sampler.policy.model
    columns = cache.columns_of(model, job.prompt_tokens + sampler.max_new_tokens - 1)
    return job.layout(sampler).slots * sum(columns) * _column(model)


def _column(model: Architecture) -> int:
    """Returns the bytes of one token's keys and values in one layer."""
    return 2 * model.kv_heads * model.head_size * jnp.dtype(model.compute_dtype).itemsize


def _generation(sampler: Sampler, job: Job, shards: int, trained: int) -> Need:
    layout, held = job.layout(sampler), _cache(sampler, job)
    policy = dataclasses.replace(sampler.policy, shortest=0)
    prefill = pass_memory.packed_passes(policy, layout.prompts, job.prompt_tokens, 0, shards)[0]
    model = prefill.model
    # All prompts' keys and values before they go to their slots, and a micro-batch's.
    token = model.layers * _column(model)
    prompts = token * layout.prompts * job.prompt_tokens
    prefilling = prompts + token * prefill.slots + prefill.forward
    # The logits, as computed and as sampled from. An attention's own copy of its layer's cache.
    step = 2 * pass_memory.FLOAT * layout.slots * model.vocab_size + held // model.layers
    # The last rows move to a smaller cache.
    tail = held * layout.tail(sampler.max_new_tokens, sampler.can_stop) // layout.slots
    if layout.refills:
        most = prefill.copy + held + max(prefilling, step, tail)
    else:  # The cache is made after the prompts are read, and the weights' copy after that.
        most = max(prefilling, held + prompts, held + prefill.copy + max(step, tail))
    scratch = pass_memory.adapters(policy, trained) + most - held
    advice = f"lower generation_batch_size (now {sampler.batch_size}), {_LENGTHS}"
    if smaller := pass_memory.dtype_advice(policy):
        advice += f", or {smaller}"
    return Need(held, pass_memory.with_gaps(scratch), advice)


def _reward_pass(model: Architecture, rows: int, length: int, mesh: Mesh) -> int:
    """Estimates a reward model's pass. Its attention has a mask, and the kernel a copy of that."""
    rows = -(-rows // sharding.local_mesh(mesh).size)
    read = pass_memory.Pass(model, rows * length, ((rows, length),), mesh.shape[sharding.MODEL])
    return pass_memory.with_gaps(read.forward + (1 + read.itemsize) * rows * length**2)
