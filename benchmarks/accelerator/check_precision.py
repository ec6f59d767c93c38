"""Holds bfloat16 and the fused attention kernel to float32 arithmetic."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator import findings, models, sizes
from jaxppo.lm.models.architecture import read_architecture
from jaxppo.lm.models.attention import attend
from jaxppo.lm.models.policy import LanguagePolicy
from jaxppo.lm.models.weights import load_params
from jaxppo.types import Variables

_ROWS = 4
# bfloat16 keeps 8 bits, so one rounding is off by up to 0.004. A wrong mask is off by about 1.
_MAX_ERROR = 0.05


def main():
    work = sizes.for_checks()
    attention(work)
    bfloat16(work)


def attention(work):
    """With an odd length, grouped heads and padding, none of which cuDNN takes as it comes."""
    shape, length, random = work.shape, work.prompt_tokens + 1, np.random.default_rng(0)
    queries = _ROWS, length, shape.heads, shape.head_size
    keys = _ROWS, shape.kv_heads, length, shape.head_size
    *inputs, cotangent = (
        random.normal(size=size).astype(jnp.bfloat16) for size in (queries, keys, keys, queries)
    )
    real = np.arange(length) >= np.arange(_ROWS)[:, None] * length // _ROWS
    visible = (np.tri(length, dtype=bool) & real[:, None]) | np.eye(length, dtype=bool)

    def plain(query, key, value, visible):
        key, value = (x.repeat(shape.heads // shape.kv_heads, axis=1) for x in (key, value))
        scores = jnp.einsum("bqhd,bhkd->bhqk", query, key) / shape.head_size**0.5
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf))
        return jnp.einsum("bhqk,bhkd->bqhd", weights, value)

    def with_gradients(function, visible, *inputs):
        output, pull_back = jax.vjp(lambda *inputs: function(*inputs, visible), *inputs)
        return output, *pull_back(cotangent.astype(output.dtype))

    run = jax.jit(with_gradients, static_argnums=0)
    with jax.default_matmul_precision("highest"):
        wanted = run(plain, visible, *(x.astype(np.float32) for x in inputs))
    program = run.lower(attend, visible, *inputs).compile()
    worst = np.max(list(map(_error, program(visible, *inputs), wanted)))

    what, device = "fused attention equals plain, with its gradients", jax.devices()[0]
    if "__cudnn$fmha" in program.as_text():
        findings.at_most(what, worst, _MAX_ERROR)
    elif "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8:
        findings.check(what, False, "the card has the kernel, but jaxppo did not use it")
    else:
        findings.not_run(what, "the fused kernel needs an NVIDIA card, Ampere or later")
        findings.at_most("unfused attention equals plain, with its gradients", worst, _MAX_ERROR)


def bfloat16(work):
    folder, random = models.write("model", work.shape), np.random.default_rng(0)
    prompt, tokens = (
        random.integers(work.shape.vocabulary, size=(_ROWS, length), dtype=np.int32)
        for length in (work.prompt_tokens, work.new_tokens)
    )
    context = {"tokens": prompt, "mask": np.arange(work.prompt_tokens) >= np.arange(_ROWS)[:, None]}
    params = load_params(folder, read_architecture(folder))

    def gradient_and_log_probs(dtype):
        model = read_architecture(folder, compute_dtype=dtype)
        policy = LanguagePolicy(model=model, temperature=1.0, source=str(folder))

        def total(params):
            rows = SimpleNamespace(context=context, action=tokens, mask=np.ones(tokens.shape, bool))
            log_prob = policy.evaluate(Variables({"actor": params}), rows).log_prob
            return log_prob.sum(), log_prob

        return jax.jit(jax.grad(total, has_aux=True))(params)

    with jax.default_matmul_precision("highest"):
        wanted_gradient, wanted = gradient_and_log_probs("float32")
    gradient, log_probs = gradient_and_log_probs("bfloat16")
    gap = np.abs(np.asarray(log_probs) - np.asarray(wanted)).max()
    findings.at_most("bfloat16's log-probs are near float32's (the largest gap)", gap, _MAX_ERROR)
    error = _error(gradient, wanted_gradient)
    findings.at_most("bfloat16's gradient is near float32's (relative error)", error, _MAX_ERROR)


def _error(found, wanted):
    """The norm of the difference of two trees, as a share of the wanted one's."""
    found, wanted = (
        np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, wanted)
    )
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
