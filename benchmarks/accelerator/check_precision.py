"""Compares bfloat16 and the fused attention kernel with float32 arithmetic on padded rows."""

import dataclasses
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator import findings, models, sizes
from jaxppo._backends.attention import Dense
from jaxppo.lm.models import LanguagePolicy, head, load_params, read_architecture, transformer
from jaxppo.lm.models.architecture import AttentionSpec
from jaxppo.lm.models.generation import generate
from jaxppo.types import Variables

_PROMPTS, _GROUP = 4, 3
# bfloat16 keeps 8 bits, so one rounding is off by up to 0.004. A wrong mask is off by about 1.
_MAX_ERROR = 0.05


def main():
    compare(lambda model, length: model)


def with_windows():
    """Every other layer has a sliding window, which is shorter than most rows."""

    def windowed(model, length):
        attention_specs = [
            AttentionSpec(model.rope, None if n % 2 else length // 3) for n in range(model.layers)
        ]
        return dataclasses.replace(model, attention_specs=tuple(attention_specs))

    compare(windowed)


def compare(change):
    """Has an odd length, grouped heads, shared prompts, several micro-batches and ragged rows."""
    work, random = sizes.for_checks(), np.random.default_rng(0)
    folder, length = models.shared(work.shape), work.prompt_tokens + work.new_tokens
    exact = change(read_architecture(folder), length)
    model, params = dataclasses.replace(exact, compute_dtype="bfloat16"), load_params(folder, exact)
    prompts = random.integers(work.shape.vocabulary, size=(_PROMPTS, work.prompt_tokens), dtype="i")
    starts = np.linspace(0, work.prompt_tokens - 1, _PROMPTS)[:, None]
    context = {"tokens": prompts, "mask": np.arange(work.prompt_tokens) >= starts}
    context = {name: x.repeat(_GROUP, axis=0) for name, x in context.items()}
    rules = {"max_new_tokens": work.new_tokens, "group_size": _GROUP}
    sampled, _ = generate(model, params, *context.values(), jax.random.key(0), **rules)
    tokens = np.asarray(sampled.tokens)
    mask = np.arange(work.new_tokens) < random.integers(1, work.new_tokens, (len(tokens), 1))
    policy = LanguagePolicy(model=model, temperature=1.0, source=str(folder), budget=2 * length)

    def packed(params):
        rows = SimpleNamespace(context=context, action=tokens, mask=mask)
        log_prob = policy.evaluate(Variables({"actor": params}), rows).log_prob
        return log_prob.sum(), log_prob

    def padded(params):
        whole = np.concatenate([context["tokens"], tokens], axis=1)
        exists = np.concatenate([context["mask"], np.ones_like(mask)], axis=1)
        visible = (exists[:, None] & np.tri(length, dtype=bool)) | np.eye(length, dtype=bool)
        positions = jnp.maximum(exists.cumsum(axis=1) - 1, 0)
        hidden, _ = transformer.forward(exact, params, whole, positions, Dense(jnp.array(visible)))
        logits = head.logits(exact, params, hidden[:, work.prompt_tokens - 1 : -1])
        log_prob = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None], 2)[..., 0]
        return (log_prob * mask).sum(), log_prob

    with jax.default_matmul_precision("highest"):
        wanted_gradient, wanted = jax.jit(jax.grad(padded, has_aux=True))(params)
    program = jax.jit(jax.grad(packed, has_aux=True)).lower(params).compile()
    gradient, log_probs = program(params)

    what, device = "attention has the fused kernel", jax.devices()[0]
    if "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8:
        findings.check(what, "__cudnn$fmha" in program.as_text(), device.device_kind)
    else:
        findings.not_run(what, "it needs an NVIDIA card, Ampere or later")
    gaps = {"decoding's": sampled.log_prob - wanted, "the update's": log_probs - wanted * mask}
    for whose, gap in gaps.items():
        what = f"{whose} log-probs are near float32's (the largest gap)"
        findings.at_most(what, np.abs(gap).max(), _MAX_ERROR)
    error = _error(gradient, wanted_gradient)
    findings.at_most("the gradient is near float32's (relative error)", error, _MAX_ERROR)


def _error(found, wanted):
    """The norm of the difference of two trees, as a share of the wanted one's."""
    found, wanted = (
        np.concatenate([np.asarray(x, np.float32).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, wanted)
    )
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)
