"""What generation, scoring and the update hold on a GPU, counted array by array.

Barriers in the model fix the order of its layers and passes (see `parallel.just_in_time`), so the
most that a phase holds is what it carries along, and the largest of its parts.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo._devices import backend, sharding
from jaxppo._learning import Need, Shapes
from jaxppo.lm.models import (
    Architecture,
    Sampler,
    attention,
    head,
    packing,
    parameter_shapes,
    slots,
)
from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.settings import RLHFSettings

_FLOAT = 4
# The backward pass has arrays of many sizes and lifetimes, and XLA's packing leaves gaps.
_WITH_GAPS = 1.15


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
    return max(sum(_cache(sampler, job)) for job in jobs)


def needs(
    config: RLHFSettings, collector: RLHFCollector, jobs: Sequence[Job], shapes: Shapes
) -> dict[str, Need]:
    """The first job is a rollout, and any other an evaluation."""
    sampler, mesh = collector.sampler, collector.mesh
    policy, new, shards = sampler.policy, sampler.max_new_tokens, mesh.shape[sharding.MODEL]
    trunks = [x for x in (policy.model, policy.critic) if isinstance(x, Architecture)]

    def passes(rows: int, length: int) -> list[_Pass]:
        size = packing.capacity_for(rows, length, policy.budget)
        tile, reach = packing.tiling(size, length)
        sizes = size // tile, tile, reach, shards, min(size, rows * new)
        return [_Pass(x, *sizes, bool(policy.lora)) for x in trunks]

    gradient = sharding.bytes_per_device(shapes.variables.params, mesh)
    adapters = gradient if policy.lora else 0  # Scaled, and perhaps cast.
    rows, length = config.batch_size // mesh.size, jobs[0].prompt_tokens + new - 1
    learning = passes(rows // config.minibatches, length)
    accumulates = learning[0].slots < rows // config.minibatches * length
    # A separate critic's pass may be interleaved with the actor's.
    backward = sum(_backward(read, gradient // len(trunks), accumulates) for read in learning)
    smaller_batch = f"lower generation_batch_size (now {sampler.batch_size})"
    smaller_batch += ", max_prompt_tokens or max_new_tokens"
    smaller_part = f"lower micro_batch_tokens (now {packing.token_budget(policy.budget):,})"
    smaller_step = smaller_part + ("" if config.remat else " or set remat=True")
    held, scratch = max(
        (
            _generation(passes(x.layout(sampler).prompts, x.prompt_tokens)[0], sampler, x)
            for x in jobs
        ),
        key=sum,
    )
    scoring = max(_scoring(passes(x.layout(sampler).rows, x.prompt_tokens + new - 1)) for x in jobs)
    phases = {
        "generation": Need(held, adapters + scratch, smaller_batch),
        "scoring": Need(0, adapters + scoring, smaller_part),
        "the update": Need(gradient, adapters + int(_WITH_GAPS * backward), smaller_step),
    }
    if judges := collector.scorer.models.values():
        most = max(
            _Pass(x.model, x.batch_shape[0] // shards, x.batch_shape[1], 0, shards).forward
            for x in judges
        )
        phases["the reward"] = Need(0, most, "lower RewardModel.batch_size or max_length")
    return phases


def _cache(sampler: Sampler, job: Job) -> tuple[int, int]:
    """Of the prompts, and of the completions."""
    each, layout = _token_cache(sampler.policy.model), job.layout(sampler)
    return each * layout.prompts * job.prompt_tokens, each * layout.slots * sampler.max_new_tokens


def _token_cache(model: Architecture) -> int:
    numbers = 2 * model.layers * model.kv_heads * model.head_size
    return numbers * jnp.dtype(model.compute_dtype).itemsize


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One device's part of a pass through a model. The properties are in bytes."""

    model: Architecture
    tiles: int
    tile: int
    reach: int
    """The earlier slots that a tile attends to."""
    shards: int
    scored: int = 0
    """The most tokens that the head reads."""
    lora: bool = False

    @property
    def slots(self) -> int:
        return self.tiles * self.tile

    @property
    def number(self) -> int:
        return jnp.dtype(self.model.compute_dtype).itemsize

    @property
    def is_cast(self) -> bool:
        return self.number != _FLOAT

    @property
    def stream(self) -> int:
        """The residual stream, between two layers."""
        return _FLOAT * self.slots * self.model.width

    @property
    def layer_matrices(self) -> int:
        layer = parameter_shapes(self.model)["layers"]["0"]
        return self.number * sum(math.prod(x.shape) for x in jax.tree.leaves(layer) if x.ndim == 2)

    @property
    def table(self) -> int:
        """The head's matrix, in the type of its product."""
        return self.number * self.model.vocab_size * self.model.width

    def columns(self, count: int) -> int:
        """Of projections with this many outputs in all."""
        return self.number * self.slots * count

    def fetched(self, size: int) -> int:
        """The copies that weights of this size need: the cast shard, and the gathered whole."""
        return size // self.shards * self.is_cast + size * (self.shards > 1)

    @property
    def heads(self) -> int:
        """Queries, keys and values."""
        return self.columns((self.model.heads + 2 * self.model.kv_heads) * self.model.head_size)

    @property
    def inner(self) -> int:
        """What the MLP's first projections give."""
        return self.columns(self.model.mlp_width * (1 + self.model.gated_mlp))

    @property
    def scores(self) -> int:
        """The fused kernel needs only its mask. Without it, a chunk's scores and their softmax."""
        model, each = self.model, self.tile * (self.reach + self.tile)
        keys = 4 * self.number * self.tiles * self.reach * model.kv_heads * model.head_size
        here = backend.platform() != "gpu" or attention.has_cudnn_attention()
        if here and attention.kernel_fits(model.compute_dtype, model.head_size):
            return keys + self.number * self.visible
        group = model.heads // model.kv_heads * each
        count = attention.groups_at_once(self.tiles * model.kv_heads, group)
        return keys + (_FLOAT + self.number) * count * group

    @property
    def visible(self) -> int:
        return self.slots * (self.reach + self.tile)

    @property
    def lookup(self) -> int:
        """Each shard of the embedding answers for the rows of all shards."""
        return self.stream * (1 + self.shards)

    @property
    def layer(self) -> int:
        """An adapter's result lies beside its matrix's until they are added."""
        width, sums = self.columns(self.model.width), 1 + self.lora
        # As projected, as rotated, and the mixed values.
        attention = (sums + 2) * self.heads + self.scores
        mlp = self.inner + (self.inner if self.lora else self.columns(self.model.mlp_width))
        # XLA joins matrices that read the same input, in a copy.
        weights = self.fetched(self.layer_matrices) + self.layer_matrices
        return 2 * self.stream + width + max(attention, mlp) + weights

    @property
    def forward(self) -> int:
        return self.visible + max(self.lookup, self.layer)

    @property
    def logits(self) -> tuple[int, int]:
        """A block's, and those that are kept for the backward pass."""
        if self.model.head != "language":
            return 0, 0
        block, keep = head.blocking(self.model, self.scored)
        each = _FLOAT * self.model.vocab_size
        return each * block, each * self.scored * keep

    @property
    def head(self) -> int:
        if self.model.head != "language":
            return 0
        return self.fetched(self.table) + self.logits[0] + 2 * self.stream


def _generation(prefill: _Pass, sampler: Sampler, job: Job) -> tuple[int, int]:
    """What is held, and the scratch."""
    model, layout, (prompts, own) = prefill.model, job.layout(sampler), _cache(sampler, job)
    copy = (model.layers * prefill.layer_matrices + prefill.table) // prefill.shards
    copy *= prefill.is_cast
    # A part's keys and values, by layer and stacked, and all the prompts' before they are split up.
    filling = prefill.forward + 2 * prefill.slots * _token_cache(model) + prompts
    # The logits, as computed and as sent to their rows' devices, then shifted, in blocks.
    step = 3 * _FLOAT * layout.slots * model.vocab_size + (prompts + own) // model.layers
    if len(layout.stages(sampler.max_new_tokens, bool(sampler.stop_tokens))) > 1:
        step += (prompts + own) // 2  # The cache of the next stage, or of the last.
    scratch = max(filling, step) if layout.refills else max(filling - own - copy, step)
    # A CPU may keep less of the copy.
    sure = 0 if backend.on_cpu() else copy
    return prompts + own + sure, scratch + copy - sure


def _scoring(passes: list[_Pass]) -> int:
    """One pass at a time, with the actor's hidden states kept for the critic."""
    return passes[0].stream + max(max(x.forward, x.head) for x in passes)


def _backward(read: _Pass, gradient: int, accumulates: bool) -> int:
    """Beside one gradient. As the pass goes back, kept activations give way to gradients."""
    model, trained = read.model, not read.lora
    projections = read.heads + read.columns(model.width) + read.inner
    kept = model.layers * (read.stream + projections * (not model.remat)) + read.visible
    # A layer is computed again, and each of its arrays gets a gradient.
    layer = read.layer + projections + read.stream + read.scores
    layer += trained * read.layer_matrices * (1 + (read.shards > 1))
    # So do the logits, and the head's gradient is added up whole, in float32.
    head = read.head + sum(read.logits) + 2 * read.stream
    head += trained * _FLOAT * model.vocab_size * model.width * (read.shards > 1)
    table = trained * _FLOAT * model.vocab_size * model.width // read.shards
    first = kept + table + max(head, layer)
    last = max(layer, read.lookup)
    if accumulates:  # XLA may put off adding a micro-batch's gradient until it has all of it.
        return max(first, last + gradient)
    return max(first - gradient, last + table * model.tied_head)
