"""What the passes through a model hold on a device, forwards and backwards, array by array.

A pass is a loop over the layers and one over the head's blocks. So the most that it holds is what
it carries along, and the larger of one layer and one block.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxppo._backends import attention, backend, transformer_tuning
from jaxppo._backends.bucketed_attention import BucketShapes, bucket_shapes
from jaxppo._devices import sharding
from jaxppo.lm.models import Architecture, LanguagePolicy, head, packing, parameter_shapes
from jaxppo.task import Footprint, Need, Shapes

FLOAT = 4
# For the small arrays, and the gaps that XLA leaves between large ones.
_WITH_GAPS = 1.1


@dataclasses.dataclass(frozen=True)
class Pass:
    """One device's pass of a micro-batch through a model. The properties are in bytes."""

    model: Architecture
    slots: int
    buckets: BucketShapes
    """The shapes into which attention unpacks the rows."""
    shards: int
    scored: int = 0
    """The most tokens that the head reads."""
    trained: bool = False
    """Whether the matrices are float32 masters, which get gradients."""
    is_one_micro_batch: bool = True
    """Whether one micro-batch holds all the rows."""

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.model.compute_dtype).itemsize

    def columns(self, count: int) -> int:
        """Returns the bytes of projections with this many outputs in all."""
        return self.itemsize * self.slots * count

    @property
    def stream(self) -> int:
        """The residual stream, between two layers."""
        return FLOAT * self.slots * self.model.width

    @property
    def layer_matrices(self) -> int:
        stacks = jax.tree.leaves(parameter_shapes(self.model)["layers"])
        return self.itemsize * sum(math.prod(x.shape[1:]) for x in stacks if x.ndim == 3)

    @property
    def table(self) -> int:
        """The head's matrix, in the type of its product."""
        is_read = self.model.head == "language"
        return is_read * self.itemsize * self.model.vocab_size * self.model.width

    @property
    def copy(self) -> int:
        """A copy of all layers' matrices, and of the head's if that has to be cast."""
        table = self.table * (self.trained and self.itemsize != FLOAT)
        return (self.model.layers * self.layer_matrices + table) // self.shards

    @property
    def casts(self) -> int:
        """The cast weights. XLA also transposes a stack split along its inputs, to gather it."""
        model = self.model
        turned = self.itemsize * model.layers * model.width * model.mlp_width // self.shards
        return self.copy * (self.trained and self.itemsize != FLOAT) + turned * (self.shards > 1)

    @property
    def inner(self) -> int:
        """What the MLP's first projections give."""
        return self.columns(self.model.mlp_width * (1 + self.model.gated_mlp))

    @property
    def heads(self) -> int:
        """Queries, keys and values."""
        return self.columns((self.model.heads + 2 * self.model.kv_heads) * self.model.head_size)

    @property
    def unpacked(self) -> int:
        """Queries, keys, values and outputs, in attention's buckets."""
        places, model = sum(map(math.prod, self.buckets)), self.model
        return self.itemsize * places * 2 * (model.heads + model.kv_heads) * model.head_size

    @property
    def scores(self) -> int:
        """Without the fused kernel: a mask, and a chunk's scores, softmax and rounded softmax."""
        if backend.on_cpu() or _is_fused(self.model):
            return 0
        count, length = self.buckets[-1]
        each = count * self.model.heads * length
        chunk = each * attention.queries_per_chunk(length, each)
        return length**2 + (2 * FLOAT + self.itemsize) * chunk

    @property
    def layer(self) -> int:
        """One layer's arrays, and its matrices, which the scan copies or gathers."""
        mlp = self.inner + self.columns(self.model.mlp_width)
        mixing = 2 * self.heads + self.unpacked + self.scores
        return 2 * self.stream + self.layer_matrices + max(mlp, mixing)

    @property
    def lookup(self) -> int:
        """The embeddings. Each shard of the table looks up the rows of all shards."""
        return self.stream * (1 + self.shards)

    @property
    def forward(self) -> int:
        return max(self.lookup, self.layer)

    @property
    def logits(self) -> tuple[int, int]:
        """A block's logits, and those that are kept for the backward pass."""
        if not self.table:
            return 0, 0
        block, keep = head.blocking(self.model, self.scored)
        size = FLOAT * self.model.vocab_size * block
        return size, size * -(-self.scored // block) * keep

    @property
    def is_padded(self) -> bool:
        """Whether the head's products read copies, because the vocabulary has an odd size."""
        return bool(self.model.vocab_size % transformer_tuning.ALIGNED)

    @property
    def head(self) -> int:
        """The head's arrays, and the next layer's matrices, which are gathered meanwhile."""
        gathered = (self.table + self.layer_matrices) * (self.shards > 1)
        return gathered + self.table * self.is_padded + self.logits[0] + self.stream

    @property
    def kept(self) -> int:
        """What the layers hand to the backward pass."""
        model = self.model
        if model.remat:
            return model.layers * self.columns(model.width)
        projections = self.inner + self.columns(model.width + model.heads * model.head_size)
        projections += self.heads * bool(model.query_key_norm)
        return model.layers * (self.stream + projections + self.unpacked)

    @property
    def layer_backward(self) -> int:
        """One layer's arrays, as kept or computed again, beside their gradients."""
        matrices = self.layer_matrices * (1 + self.trained)
        mlp = 2 * self.inner + self.columns(self.model.mlp_width)
        return 3 * self.stream + matrices + self.unpacked + max(mlp, self.unpacked) + self.scores

    @property
    def head_backward(self) -> int:
        """The matrix's gradient is added up whole, in float32, and leaves in the product's type."""
        block, kept = self.logits
        d_logits = block * self.itemsize // FLOAT * (1 + self.is_padded)
        gradient = self.table * FLOAT // self.itemsize * self.trained
        rounded = self.table * (self.trained and self.shards == 1)
        # XLA takes the last layer out of a loop that gathers, and computes it again meanwhile.
        early = self.inner * (self.model.remat and self.shards > 1)
        most = max(kept + d_logits, rounded - block)
        return self.head + 2 * self.stream + early + gradient + most


class PolicyMemory:
    """Estimates a policy's passes over a device's `rows`, of `length` tokens with some `scored`."""

    def __init__(self, policy: LanguagePolicy, mesh: Mesh, shapes: Shapes, fields: str) -> None:
        """`fields` names those that set a row's length."""
        self._policy, self._mesh, self._fields = policy, mesh, fields
        self.trained = sharding.bytes_per_device(shapes.variables.params, mesh)
        # LoRA's copies for joined matrices, which are padded with zeros.
        self.adapters = 2 * self.trained * bool(policy.lora)

    def passes(self, rows: int, length: int, scored: int) -> list[Pass]:
        """Returns each trunk's pass. A prefill scores nothing, and has no shortest row."""
        policy = self._policy
        slots = packing.capacity_for(rows, length, policy.budget, policy.together)
        buckets: BucketShapes = ((1, slots),)
        if not backend.on_cpu():
            shortest = policy.shortest if scored else 0
            buckets = bucket_shapes(rows, length, slots, shortest, policy.together)
        sizes = slots, buckets, self._mesh.shape[sharding.MODEL], min(slots, rows * scored)
        trunks = [x for x in (policy.model, policy.critic) if isinstance(x, Architecture)]
        return [Pass(x, *sizes, not policy.lora, slots >= rows * length) for x in trunks]

    def scoring(self, rows: int, length: int, scored: int, reads_actor: bool = True) -> Need:
        """Estimates one pass at a time, with the actor's hidden states kept for the critic."""
        passes = self.passes(rows, length, scored)
        if not reads_actor:  # The reference needs no cast.
            passes[0] = dataclasses.replace(passes[0], trained=False)
        carried = self.adapters + sum(x.casts for x in passes) + passes[0].stream
        most = max(max(x.forward, x.head) for x in passes)
        return Need(0, with_gaps(carried + most), self._advice(length, backwards=False))

    def update(self, rows: int, length: int, scored: int) -> Need:
        """Estimates a gradient. Several micro-batches add to a sum, on one device in place."""
        passes, gradient = self.passes(rows, length, scored), self.trained
        total = gradient * (not passes[0].is_one_micro_batch)
        own = gradient * (not total or bool(self._policy.lora) or self._mesh.size > 1)
        carried = self.adapters + total + sum(x.casts + x.kept for x in passes)
        most = max(max(x.head_backward, own + max(x.layer_backward, x.lookup)) for x in passes)
        advice = self._advice(length, backwards=True)
        return Need(gradient, with_gaps(carried + most - gradient), advice)

    def _advice(self, length: int, *, backwards: bool) -> str:
        """Advises how to shrink a micro-batch, which holds a whole row."""
        policy, budget = self._policy, packing.token_budget(self._policy.budget)
        ways = [f"lower micro_batch_tokens (a micro-batch has {budget:,})"]
        if policy.together * length >= budget:
            ways = [f"lower {self._fields} (a row of {length + 1:,} tokens is computed at once)"]
        ways += ["set remat=True"] * (backwards and not policy.model.remat)
        return " or ".join([*ways, *filter(None, [dtype_advice(policy)])])


def language_footprint(policy: LanguagePolicy, **own: Any) -> Footprint:
    """Completes a stage's `own` fields with the advice that suits every stage."""
    return Footprint(
        traced=False,
        model="model",
        fewer_trained="train adapters with lora=lm.LoRA()",
        smaller_frozen=dtype_advice(policy),
        exact=True,
        **own,
    )


def with_gaps(size: int) -> int:
    return int(_WITH_GAPS * size)


def dtype_advice(policy: LanguagePolicy) -> str | None:
    return 'set dtype="bfloat16"' if policy.model.compute_dtype == "float32" else None


def _is_fused(model: Architecture) -> bool:
    """Returns whether attention is cuDNN's. A card that is only assumed is a recent one."""
    has_kernel = jax.default_backend() == "cpu" or attention.has_cudnn_attention()
    return has_kernel and attention.suits_kernel(model.compute_dtype, model.head_size)
