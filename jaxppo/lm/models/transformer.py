"""A whole model: a scan over its layers for many tokens, and an unrolled step for decoding."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxppo._backends import transformer_tuning
from jaxppo._backends.attention import View
from jaxppo.lm.models import head, lora, parallel, token_rows
from jaxppo.lm.models.architecture import Architecture, Params
from jaxppo.lm.models.layers import CAST, layer, look_up, norm, read_as
from jaxppo.types import Array, Tree

_ROUNDED = "rounded stream"


def forward(
    model: Architecture,
    params: Params,
    tokens: Array,
    positions: Array,
    view: View,
    types: Array | None = None,
) -> tuple[Array, Tree]:
    """Returns the last hidden states, float32 [rows, time, width], and all keys and values.

    Args:
        tokens, positions: [rows, time].
        types: for an encoder, which of a pair's two texts each token belongs to.
    """
    apply = parallel.with_whole_weights(functools.partial(layer, model), model.compute_dtype)

    def through(x: Array, own: tuple[Params, Params | None, Array]) -> tuple[Array, Tree]:
        weights, cast, kind = own
        weights = jax.tree.map(read_as, cast, weights) if cast else weights
        return apply(weights, x, positions, view, kind)

    def through_rounded(x: Array, own: Tree) -> tuple[Array, Tree]:
        """Applies a layer, but saves a rounded `x`, of half the size, for the backward pass."""
        rounded = checkpoint_name(x.astype(model.compute_dtype), _ROUNDED).astype(x.dtype)
        exact = through(*jax.lax.stop_gradient((x, own)))
        return jax.tree.map(read_as, exact, through(read_as(rounded, x), own))

    rounds = model.remat and model.compute_dtype != "float32"
    # Only named results are kept. Gathered weights would add up to the whole model.
    names = (_ROUNDED,) if model.remat else transformer_tuning.saved_activations()
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    x, kept = jax.lax.scan(
        jax.checkpoint(through_rounded if rounds else through, policy=policy, prevent_cse=False),
        _embed(model, params, tokens, positions, types),
        (params["layers"].arrays, params.get(CAST, {}).get("layers"), np.array(model.layer_kinds)),
    )
    return norm(model, params["norm"], x) if model.is_decoder else x, kept


def for_decoding(model: Architecture, params: Params) -> Params:
    """Unstacks the layers, cast and with adapters merged. A scan would copy one for each token."""
    layers, stacks = [], params["layers"].arrays
    for index in range(model.layers):
        own = _of_layer(model, jax.tree.map(lambda x, index=index: x[index], stacks))
        # Or XLA merges all layers' adapters in one kernel, from all their products in float32.
        stacks, own = transformer_tuning.just_in_time(stacks, own)
        layers.append(own)
    return params | {"layers": layers, CAST: head.cast(model, params)}


def step(
    model: Architecture, params: Params, tokens: Array, positions: Array, views: Sequence[View]
) -> tuple[Array, list[Tree]]:
    """Feeds a few tokens, [rows, time], to weights `for_decoding`. Each view is a layer's cache."""
    x, kept = _embed(model, params, tokens, positions), []
    for weights, view, kind in zip(params["layers"], views, model.layer_kinds, strict=True):
        x, of_layer = _layer_step(model, kind, weights, x, positions, view)
        kept.append(of_layer)
    return norm(model, params["norm"], x), kept


def check_length(model: Architecture, length: int) -> None:
    if length > model.max_length:
        raise ValueError(
            f"Prompt and completion take {length} positions, but the model has {model.max_length}. "
            "Use shorter prompts or fewer new tokens."
        )


def _embed(
    model: Architecture, params: Params, tokens: Array, positions: Array, types: Array | None = None
) -> Array:
    x = look_up(params["embedding"], tokens).astype(jnp.float32)
    # A master is rounded as a frozen copy of it is, or their KL would not start at 0.
    precision = jnp.finfo(model.compute_dtype)
    x = jax.lax.reduce_precision(x, precision.nexp, precision.nmant)
    if token_rows.ROWS in params:
        x += token_rows.embedding_change(model, params, tokens)
    x *= model.embedding_scale
    if model.pad_token is not None:
        x = jnp.where((tokens == model.pad_token)[..., None], jax.lax.stop_gradient(x), x)
    if not model.rope:
        x += look_up(params["positions"], positions)
    if model.token_types:
        x += look_up(params["token_types"], 0 * tokens if types is None else types)
    return x if model.is_decoder else norm(model, params["norm"], x)


# The inner jits let unrolled layers share one trace.
@functools.partial(jax.jit, static_argnums=0)
def _of_layer(model: Architecture, weights: Params) -> Params:
    merged = lora.merged(weights, model.compute_dtype)
    return parallel.in_place(parallel.cast_matrices(merged, model.compute_dtype))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _layer_step(model: Architecture, kind: int, weights: Params, *rows: Tree) -> Tree:
    """Applies a layer to a few tokens. They are far smaller than the weights, which stay put."""
    x, positions, view = rows
    return parallel.on_own_rows(layer(model, weights, x, positions, view, kind), weights)
