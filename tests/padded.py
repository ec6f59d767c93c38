"""The plain path that packing is held to: every row whole, padded, and with all its logits."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxppo._backends.attention import Dense
from jaxppo.lm.data import Input
from jaxppo.lm.models import classify, head, pack_texts, transformer


def hidden_states(model, params, tokens, mask):
    """[rows, time, width]. Padding may be anywhere, and takes up no position."""
    mask, time = jnp.asarray(mask, bool), tokens.shape[1]
    positions = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    visible = (mask[:, None] & jnp.tri(time, dtype=bool)) | jnp.eye(time, dtype=bool)
    return transformer.forward(model, params, tokens, positions, Dense(visible))[0]


def read(model, params, context, tokens, exists, temperature=1.0):
    """The hidden state before each token of the completions, its log-prob, and the entropy."""
    hidden = hidden_states(
        model,
        params,
        jnp.concatenate([context["tokens"], tokens[:, :-1]], axis=1),
        jnp.concatenate([context["mask"], exists[:, :-1]], axis=1),
    )[:, -tokens.shape[1] :]
    log_p = jax.nn.log_softmax(head.logits(model, params, hidden) / temperature)
    chosen = jnp.take_along_axis(log_p, tokens[..., None], axis=2)[..., 0]
    return hidden, chosen, -(jnp.exp(log_p) * log_p).sum(axis=2)


def logits_of_one_text(model, params, ids, types=None):
    """A classifier's, with no other text and no padding in the row."""
    text = Input(list(ids), [0] * len(ids) if types is None else list(types))
    return np.asarray(classify(model, params, pack_texts(model, [text], len(ids))))[0, 0]
