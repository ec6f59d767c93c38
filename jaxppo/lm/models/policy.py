"""A language model as a policy: a row is a completion, and its context is the prompt."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jaxppo.lm.hub import model_files
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.decoder import completion_hidden_states
from jaxppo.lm.models.head import log_prob_and_entropy
from jaxppo.lm.models.lora import LoRA, attach, init_adapters
from jaxppo.lm.models.weights import Loader, load_params
from jaxppo.types import Array, Evaluation, Trajectory, Tree, Variables

Context = dict[str, Array]
"""The prompts' `tokens` and `mask`, each `[rows, prompt length]`, padded on the left."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguagePolicy:
    """Hashable, so it can be a static argument.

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

    independent_steps = False

    def init(self, key: Array, load: Loader = load_params) -> Variables:
        """Reads the weights from their files, the frozen ones too."""
        actor_key, critic_key = jax.random.split(key)
        reference = load(self.source, self.model)
        frozen = {"reference": reference}
        params = {"actor": self._trainable(self.model, reference, actor_key)}
        if self.critic is None:
            return Variables(params, frozen=frozen)

        trunk = {name: x for name, x in reference.items() if name != "unembedding"}
        kernel = jnp.zeros(self.model.width, jnp.float32)
        if self.load_critic:
            trunk, kernel = self.load_critic(load)
        params["critic"] = {"head": {"kernel": kernel, "bias": jnp.zeros((), jnp.float32)}}
        if isinstance(self.critic, Architecture):
            params["critic"]["trunk"] = self._trainable(self.critic, trunk, critic_key)
            if self.lora and self.load_critic:
                frozen["critic"] = trunk
        return Variables(params, frozen=frozen)

    def evaluate(self, variables: Variables, batch: Trajectory) -> Evaluation:
        rows = batch.context, batch.action, batch.mask
        hidden, log_prob, entropy = self.read(self.actor(variables), *rows)
        return Evaluation(log_prob, entropy, self.value(variables, hidden, *rows))

    def update_stats(self, stats: Tree, trajectory: Trajectory) -> Tree:
        return stats

    def actor(self, variables: Variables) -> Params:
        """The parameters of the model that generates."""
        trained = variables.params["actor"]
        return attach(self.lora, variables.frozen["reference"], trained) if self.lora else trained

    def read(
        self, params: Params, context: Context, tokens: Array, mask: Array
    ) -> tuple[Array, Array, Array]:
        """The hidden state before each token, the token's log-prob, and the entropy there."""
        hidden = _hidden(self.model, params, context, tokens, mask)
        temperature = self.temperature or 1.0  # As `generate` scores a greedy choice.
        return hidden, *log_prob_and_entropy(self.model, params, hidden, tokens, temperature)

    def value(
        self, variables: Variables, hidden: Array, context: Context, tokens: Array, mask: Array
    ) -> Array:
        """The value before each token, given the actor's `hidden` states; 0 without a critic."""
        if self.critic is None:
            return jnp.zeros(tokens.shape, jnp.float32)
        critic = variables.params["critic"]
        if isinstance(self.critic, Architecture):
            trunk = critic["trunk"]
            if self.lora:
                base = variables.frozen["critic" if "critic" in variables.frozen else "reference"]
                trunk = attach(self.lora, base, trunk)
            hidden = _hidden(self.critic, trunk, context, tokens, mask)
        return (hidden * critic["head"]["kernel"]).sum(axis=-1) + critic["head"]["bias"]

    def _trainable(self, model: Architecture, base: Params, key: Array) -> Params:
        """Arrays of its own, because training overwrites them."""
        if self.lora:
            return jax.jit(functools.partial(init_adapters, self.lora, model))(key)
        return jax.tree.map(jnp.copy, base)


def _hidden(
    model: Architecture, params: Params, context: Context, tokens: Array, mask: Array
) -> Array:
    return completion_hidden_states(model, params, context["tokens"], context["mask"], tokens, mask)
