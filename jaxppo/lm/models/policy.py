"""A language model as a policy: a row is a completion, and its context is the prompt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import optax

from jaxppo.lm.hub import model_files
from jaxppo.lm.models import head, parallel, transformer
from jaxppo.lm.models.architecture import SCORE_HEADS, Architecture, Params
from jaxppo.lm.models.classifier import class_logits
from jaxppo.lm.models.completions import LabeledMicroBatch, PackedRows, Rows
from jaxppo.lm.models.layers import CAST
from jaxppo.lm.models.lora import LoRA, attach, init_adapters
from jaxppo.lm.models.weights import Loader, blank_params, load_params, map_matrices
from jaxppo.types import Array, Evaluation, Metrics, Trajectory, Tree, Variables

MicroBatchLoss = Callable[[Evaluation, Array], tuple[Array, Metrics]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguagePolicy:
    """The `Policy` of a causal language model. It is hashable, so it can be a static argument.

    `params["actor"]` is the whole model, or LoRA adapters for `frozen["reference"]`.
    `params["critic"]` has a `head`, and a separate critic has a `trunk`: again whole, or adapters.
    """

    model: Architecture
    temperature: float
    lora: LoRA | None = None
    critic: Architecture | Literal["shared"] | None = None
    source: model_files.Source = dataclasses.field(compare=False)
    load_critic: Callable[[Loader], tuple[Params, Array]] | None = dataclasses.field(
        default=None, compare=False
    )
    """Reads the trunk and the head of a critic that starts as a reward model."""
    budget: int | None = None
    """The tokens that a device computes at once. None: the back end's default."""
    shortest: int = 0
    """Tokens that every row is expected to have. Nothing is compiled to suit shorter ones."""
    together: int = 1
    """So many rows in turn are always computed in one micro-batch."""
    keeps_reference: bool = True
    """If not, and without LoRA, nothing is frozen."""

    independent_steps = False

    def init(self, key: Array, load: Loader = load_params) -> Variables:
        """Reads the weights from their files, the frozen ones too."""
        actor_key, critic_key = jax.random.split(key)
        # A master starts from all that the files have.
        load = functools.partial(load, dtype=self.model.frozen_dtype if self.lora else None)
        base = load(self.source, self.model)
        params, frozen = {"actor": self._trainable(self.model, base, actor_key)}, {}
        if self.keeps_reference or self.lora:
            frozen["reference"] = base if self.lora else _frozen(base, self.model.frozen_dtype)
        if self.critic is None:
            return Variables(params, frozen=frozen)

        trunk = {name: x for name, x in base.items() if name != "unembedding"}
        kernel = jnp.zeros(self.model.width, jnp.float32)
        if self.load_critic:
            trunk, kernel = self.load_critic(load)
        params["critic"] = {"head": {"kernel": kernel, "bias": jnp.zeros((), jnp.float32)}}
        if isinstance(self.critic, Architecture):
            params["critic"]["trunk"] = self._trainable(self.critic, trunk, critic_key)
            if self.lora and self.load_critic:
                frozen["critic"] = trunk
        return Variables(params, frozen=frozen)

    def shapes(self) -> Variables:
        """Returns the shapes of what `init` does, and reads no file."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0), blank_params))

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        """Scores a batch. Its gradient recomputes each micro-batch, to stay within the budget."""
        return _evaluate(self, variables.params, variables.frozen, _rows(batch))

    def micro_batched_gradient(
        self, variables: Variables, batch: Trajectory, loss: MicroBatchLoss
    ) -> tuple[Tree, Metrics]:
        """Sums the gradient and metrics of `loss(evaluation, mask)` over the micro-batches."""
        return self._gradient(variables, _rows(batch), loss)

    def cost_metrics(self, variables: Variables, batch: Trajectory) -> Metrics:
        packed = self.pack(variables, _rows(batch))
        return {"update/real_token_share": packed.packing.real_share()}

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        return stats

    def actor(self, variables: Variables) -> Params:
        """Returns the parameters of the model that generates."""
        trained = variables.params["actor"]
        return attach(self.lora, variables.frozen["reference"], trained) if self.lora else trained

    def pack(self, variables: Variables, rows: Rows) -> PackedRows:
        length = rows.context["mask"].shape[1] + rows.mask.shape[1] - 1
        transformer.check_length(self.model, length)
        return PackedRows(
            rows,
            parallel.mesh_of(variables.params, variables.frozen),
            budget=self.budget,
            shortest=self.shortest,
            together=self.together,
            causal=self.model.is_decoder,
        )

    def casting(self, params: Tree) -> Callable[[Tree], Tree]:
        """Casts the trained matrices once, and returns what adds those copies to `params`."""
        if self.lora or self.model.compute_dtype == "float32":
            return lambda params: params
        actor = _cast(self.model, params["actor"])
        if not isinstance(self.critic, Architecture):
            return lambda params: params | {"actor": params["actor"] | actor}
        trunk = _cast(self.critic, params["critic"]["trunk"])
        return lambda params: (
            params
            | {"actor": params["actor"] | actor}
            | {"critic": params["critic"] | {"trunk": params["critic"]["trunk"] | trunk}}
        )

    def forward(self, params: Params, labeled: LabeledMicroBatch) -> tuple[Array, Array, Array]:
        """Returns the hidden state before each token, its log-prob, and the entropy there."""
        hidden = labeled.hidden(self.model, params)
        temperature = self.temperature or 1.0  # As `generate` scores a greedy choice.
        return hidden, *labeled.log_prob_and_entropy(self.model, params, hidden, temperature)

    def value(
        self, variables: Variables, labeled: LabeledMicroBatch, hidden: Array | None
    ) -> Array:
        """Returns the value before each token. A shared critic needs the actor's `hidden`."""
        if self.critic is None:
            return jnp.zeros(labeled.targets.tokens.shape, jnp.float32)
        critic = variables.params["critic"]
        if isinstance(self.critic, Architecture):
            trunk = critic["trunk"]
            if self.lora:
                base = variables.frozen["critic" if "critic" in variables.frozen else "reference"]
                trunk = attach(self.lora, base, trunk)
            hidden = labeled.hidden(self.critic, trunk)
        return head.value(critic["head"], hidden)  # type: ignore[arg-type]

    def _evaluate_one(self, variables: Variables, labeled: LabeledMicroBatch) -> Evaluation:
        hidden, log_prob, entropy = self.forward(self.actor(variables), labeled)
        value = self.value(variables, labeled, hidden)
        return jax.tree.map(labeled.as_rows, Evaluation(log_prob, entropy, value))

    def _gradient(
        self, variables: Variables, rows: Rows, loss: MicroBatchLoss
    ) -> tuple[Tree, Metrics]:
        ours, packed = own_params(variables), self.pack(variables, rows)
        with_casts = self.casting(ours)
        # JAX confuses references with arrays where both meet in a scan or a shard_map.
        in_place = not (packed.packing.is_one_micro_batch or self.lora or packed.packing.mesh)

        def of_one(labeled: LabeledMicroBatch, params: Params) -> tuple[Array, Metrics]:
            now = self._evaluate_one(variables.replace(params=with_casts(params)), labeled)
            return loss(now, labeled.mask)

        def add(total: Tree, labeled: LabeledMicroBatch) -> Tree:
            _, pull_back, metrics = jax.vjp(functools.partial(of_one, labeled), ours, has_aux=True)
            if not in_place:
                return jax.tree.map(jnp.add, total, (*pull_back(1.0), metrics))
            # References take each layer's gradient in place, so no micro-batch has its own.
            sums = jax.tree.map(jax.new_ref, total[0])
            pull_back.with_refs(sums)(1.0)  # type: ignore[attr-defined]
            return jax.tree.map(jax.freeze, sums), jax.tree.map(jnp.add, total[1], metrics)

        shapes = jax.eval_shape(lambda: (ours, loss(_blank(rows), rows.mask)[1]))
        gradient, metrics = packed.fold(add, shapes)
        return jax.tree.map(jnp.zeros_like, variables.params) | gradient, metrics

    def _trainable(self, model: Architecture, base: Params, key: Array) -> Params:
        """Makes the arrays to train. They are copies, because training overwrites them."""
        return _init_adapters(self.lora, model, key) if self.lora else _masters(base)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScorePolicy(LanguagePolicy):
    """A reward model in training. `Evaluation.value` has a row's score, after its last token."""

    def _evaluate_one(self, variables: Variables, labeled: LabeledMicroBatch) -> Evaluation:
        params = self.actor(variables)
        hidden = labeled.hidden(self.model, params)
        scores = parallel.with_whole_weights(functools.partial(class_logits, self.model), "float32")
        heads = {name: params[name] for name in SCORE_HEADS if name in params}
        zeros = jnp.zeros(labeled.mask.shape, jnp.float32)
        return Evaluation(zeros, zeros, labeled.as_rows(scores(heads, hidden)[:, 0]))

    def _trainable(self, model: Architecture, base: Params, key: Array) -> Params:
        """Adds the head, which is trained whole, also beside adapters."""
        head = {name: jax.tree.map(jnp.copy, base[name]) for name in SCORE_HEADS if name in base}
        return super()._trainable(model, base, key) | head


_init_adapters = jax.jit(init_adapters, static_argnums=(0, 1))


@jax.jit
def _masters(params: Params) -> Params:
    return jax.tree.map(lambda x: jnp.array(x, jnp.float32), params)


def _frozen(params: Params, dtype: str | None) -> Params:
    return map_matrices(lambda x: x.astype(dtype), params) if dtype else params


def _cast(model: Architecture, params: Params) -> Params:
    params = jax.lax.stop_gradient(params)
    copies = {"layers": _frozen(params, model.compute_dtype)["layers"].arrays}
    return {CAST: copies | (head.cast(model, params) if model.head == "language" else {})}


def own_params(variables: Variables) -> Params:
    """Returns the actor's and the critic's parameters, without those of methods."""
    return {name: x for name, x in variables.params.items() if name in ("actor", "critic")}


def _rows(batch: Trajectory) -> Rows:
    return Rows(batch.context, batch.action, batch.mask)


def _blank(rows: Rows) -> Evaluation:
    zeros = jnp.zeros(rows.mask.shape, jnp.float32)
    return Evaluation(zeros, zeros, zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _evaluate(policy: LanguagePolicy, params: Tree, frozen: Tree, rows: Rows) -> Evaluation:
    variables = Variables(policy.casting(params)(params), frozen=frozen)

    def add(total: Evaluation, labeled: LabeledMicroBatch) -> Evaluation:
        return jax.tree.map(jnp.add, total, policy._evaluate_one(variables, labeled))

    return policy.pack(variables, rows).fold(add, _blank(rows))


def _evaluate_backward(policy: LanguagePolicy, inputs: Tree, cotangent: Evaluation) -> Tree:
    params, frozen, rows = inputs

    def linear(now: Evaluation, _: Array) -> tuple[Array, Metrics]:
        return optax.tree.vdot(now, cotangent), {}

    return policy._gradient(Variables(params, frozen=frozen), rows, linear)[0], None, None


_evaluate.defvjp(lambda policy, *inputs: (_evaluate(policy, *inputs), inputs), _evaluate_backward)
