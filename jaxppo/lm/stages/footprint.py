"""What an RLHF run's generation, scoring and update hold on a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxppo._devices import sharding
from jaxppo.lm.models import Architecture, Sampler, cache, slots
from jaxppo.lm.stages import pass_memory
from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.prompt_checks import PromptStats
from jaxppo.lm.stages.settings import RLHFSettings
from jaxppo.task import Footprint, Need, Shapes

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


def of(
    config: RLHFSettings,
    collector: RLHFCollector,
    prompts: PromptStats,
    held_out: PromptStats | None = None,
) -> Footprint:
    jobs = [Job(config.batch_size, config.group_size, prompts.length)]
    if held_out:
        jobs.append(Job(held_out.rows * config.eval_samples, config.eval_samples, held_out.length))
    return pass_memory.language_footprint(
        collector.sampler.policy,
        shapes=lambda _: _shapes(collector, jobs),
        needs=lambda _, shapes: _needs(collector, jobs, config.minibatches, shapes),
        rollout_fields="batch_size",
    )


def _shapes(collector: RLHFCollector, jobs: Sequence[Job]) -> Shapes:
    sampler, mesh = collector.sampler, sharding.local_mesh(collector.mesh)
    reward_models = [loaded.shapes for loaded in collector.reward_models]
    others = {"reward models": sharding.bytes_per_device(reward_models, mesh)}
    trajectory = collector.trajectory_shapes(jobs[0].prompt_tokens)
    return Shapes(
        sampler.policy.shapes(), trajectory, others, max(_cache(sampler, x) for x in jobs)
    )


def _needs(
    collector: RLHFCollector, jobs: Sequence[Job], minibatches: int, shapes: Shapes
) -> dict[str, Need]:
    """Estimates each phase's memory. The first job is a rollout, and any other an evaluation."""
    sampler, mesh, new = collector.sampler, collector.mesh, collector.sampler.max_new_tokens
    memory = pass_memory.PolicyMemory(sampler.policy, mesh, shapes, _LENGTHS)

    def scoring(job: Job) -> Need:
        length = job.prompt_tokens + new - 1
        return memory.scoring(job.layout(sampler).rows, length, new, sampler.scores_again)

    rows = jobs[0].rows // (mesh.size * minibatches)
    learning = memory.update(rows, jobs[0].prompt_tokens + new - 1, new)
    if (mixed := collector.supervised) is not None:
        learning = max(learning, memory.update(rows, mixed.longest, mixed.longest), key=_size)
        # Its gradient lies beside the other terms'.
        learning = learning._replace(scratch=learning.scratch + memory.trained)
    phases = {
        "generation": max((_generation(sampler, x, memory) for x in jobs), key=_size),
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


def _generation(sampler: Sampler, job: Job, memory: pass_memory.PolicyMemory) -> Need:
    layout, held = job.layout(sampler), _cache(sampler, job)
    prefill = memory.passes(layout.prompts, job.prompt_tokens, 0)[0]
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
    advice = f"lower generation_batch_size (now {sampler.batch_size}), {_LENGTHS}"
    if smaller := pass_memory.dtype_advice(sampler.policy):
        advice += f", or {smaller}"
    return Need(held, pass_memory.with_gaps(memory.adapters + most - held), advice)


def _reward_pass(model: Architecture, rows: int, length: int, mesh: Mesh) -> int:
    """Estimates a reward model's pass. Its attention has a mask, and the kernel a copy of that."""
    rows = -(-rows // sharding.local_mesh(mesh).size)
    read = pass_memory.Pass(model, rows * length, ((rows, length),), mesh.shape[sharding.MODEL])
    return pass_memory.with_gaps(read.forward + (1 + read.itemsize) * rows * length**2)
