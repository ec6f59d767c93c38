"""What generation, scoring and the update hold on a GPU, counted array by array.

Barriers in the model fix the order of its layers and passes (see `parallel.just_in_time`), so the
most that a phase holds is what it carries along, and the largest of its parts.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxppo._devices import backend, sharding
from jaxppo._learning import Need, Shapes
from jaxppo.lm.models import Architecture, Sampler, attention, head, parameter_shapes
from jaxppo.lm.stages.collector import RLHFCollector
from jaxppo.lm.stages.settings import RLHFSettings

_FLOAT = 4
# The backward pass has arrays of many sizes and lifetimes, and XLA's packing leaves gaps.
_WITH_GAPS = 1.15


class PromptLengths(NamedTuple):
    """Of the longest prompts, as they are padded."""

    learned: int
    generated: int
    """Held-out prompts count too."""


def cache_bytes(sampler: Sampler, rows: int, prompt_tokens: int) -> int:
    model, slots = sampler.policy.model, prompt_tokens + sampler.max_new_tokens - 1
    numbers = 2 * model.layers * rows * model.kv_heads * slots * model.head_size
    return numbers * jnp.dtype(model.compute_dtype).itemsize


def needs(
    config: RLHFSettings, collector: RLHFCollector, lengths: PromptLengths, shapes: Shapes
) -> dict[str, Need]:
    sampler, mesh = collector.sampler, collector.mesh
    policy, new, shards = sampler.policy, sampler.max_new_tokens, mesh.shape[sharding.MODEL]
    trunks = [x for x in (policy.model, policy.critic) if isinstance(x, Architecture)]

    def passes(rows: int, prompt_tokens: int) -> list[_Pass]:
        time = prompt_tokens + new - 1
        return [_Pass(x, rows // mesh.size, time, new, shards, bool(policy.lora)) for x in trunks]

    sampling = passes(sampler.batch_size, lengths.generated)
    parts = config.minibatches * config.micro_batches
    gradient = sharding.bytes_per_device(shapes.variables.params, mesh)
    adapters = gradient if policy.lora else 0  # Scaled, and perhaps cast.
    # A separate critic's pass may be interleaved with the actor's.
    backward = sum(
        _backward(read, gradient // len(trunks), config.micro_batches > 1)
        for read in passes(config.batch_size // parts, lengths.learned)
    )
    smaller_batch = f"lower generation_batch_size (now {sampler.batch_size})"
    smaller_batch += ", max_prompt_tokens or max_new_tokens"
    smaller_step = f"raise micro_batches (now {config.micro_batches})"
    smaller_step += "" if config.remat else " or set remat=True"
    phases = {
        "generation": _generation(sampling[0], shapes.cache, adapters, smaller_batch),
        "scoring": Need(0, adapters + _scoring(sampling), smaller_batch),
        "the update": Need(gradient, adapters + int(_WITH_GAPS * backward), smaller_step),
    }
    # A reward model's own tokenizer is taken to be about as terse as the policy's.
    judged = [
        judge.largest_batch(config.batch_size, lengths.generated + new)
        for judge in collector.scorer.models.values()
    ]
    if judged:
        most = max(_Pass(x, rows // shards, time, 1, shards).forward for x, rows, time in judged)
        phases["the reward"] = Need(0, most, "lower RewardModel.batch_size or max_length")
    return phases


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One device's part of a pass through a model. The properties are in bytes."""

    model: Architecture
    rows: int
    time: int
    scored: int
    """The last positions of each row, which the head reads."""
    shards: int
    lora: bool = False

    @property
    def number(self) -> int:
        return jnp.dtype(self.model.compute_dtype).itemsize

    @property
    def is_cast(self) -> bool:
        return self.number != _FLOAT

    @property
    def stream(self) -> int:
        """The residual stream, between two layers."""
        return _FLOAT * self.rows * self.time * self.model.width

    @property
    def hidden(self) -> int:
        return _FLOAT * self.rows * self.scored * self.model.width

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
        return self.number * self.rows * self.time * count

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
        model, each = self.model, self.time**2
        here = backend.platform() != "gpu" or attention.has_cudnn_attention()
        if here and attention.kernel_fits(model.compute_dtype, model.head_size):
            return self.number * self.rows * each
        group = model.heads // model.kv_heads * each
        count = attention.groups_at_once(self.rows * model.kv_heads, group)
        return (_FLOAT + self.number) * count * group

    @property
    def visible(self) -> int:
        return self.rows * self.time**2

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
    def chunk(self) -> tuple[int, int]:
        """The head's logits and its rows of the matrix, as many as it holds at once."""
        tokens, vocabulary = self.rows * self.scored, self.model.vocab_size
        columns = min(max(head.CHUNK_LOGITS // tokens, head.LEAST_COLUMNS), vocabulary)
        return _FLOAT * tokens * columns, self.number * columns * self.model.width

    @property
    def head(self) -> int:
        """Whole on a device, the matrix is cast a chunk at a time."""
        if self.model.head != "language":
            return 0
        matrix = self.fetched(self.table) if self.shards > 1 else 0
        return matrix + sum(self.chunk) + 2 * self.hidden


def _generation(read: _Pass, cache: int, adapters: int, advice: str) -> Need:
    model = read.model
    copy = (model.layers * read.layer_matrices + read.table) // read.shards * read.is_cast
    prompt = dataclasses.replace(read, time=max(read.time - read.scored, 1))
    # The logits, as computed and as sent to their rows' devices, then shifted, in blocks.
    step = 3 * _FLOAT * read.rows * model.vocab_size + cache // model.layers
    scratch = adapters + read.hidden + max(prompt.forward + read.visible, step)
    # A CPU may keep less of the copy.
    sure = 0 if backend.on_cpu() else copy
    return Need(cache + sure, scratch + copy - sure, advice)


def _scoring(passes: list[_Pass]) -> int:
    """One pass at a time, with the actor's hidden states kept for the critic."""
    return passes[0].hidden + max(max(x.forward, x.head) for x in passes)


def _backward(read: _Pass, gradient: int, accumulates: bool) -> int:
    """Beside one gradient. As the pass goes back, kept activations give way to gradients."""
    model, trained = read.model, not read.lora
    projections = read.heads + read.columns(model.width) + read.inner
    kept = model.layers * (read.stream + projections * (not model.remat)) + read.visible
    # A layer is computed again, and each of its arrays gets a gradient.
    layer = read.layer + projections + read.stream + read.scores
    layer += trained * read.layer_matrices * (1 + (read.shards > 1))
    # So do the logits, and a split head's gradient is whole before it is split.
    head = read.head + read.chunk[0] // 2 + 2 * read.hidden
    head += trained * read.table * (read.shards > 1)
    table = trained * _FLOAT * model.vocab_size * model.width // read.shards
    first = kept + table + max(head, layer)
    last = max(layer, read.lookup)
    if accumulates:  # XLA may put off adding a micro-batch's gradient until it has all of it.
        return max(first, last + gradient)
    return max(first - gradient, last + table * model.tied_head)
