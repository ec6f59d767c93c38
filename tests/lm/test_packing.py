"""Packed rows against the plain padded path."""

import dataclasses

import chex
import fused_kernel
import jax
import jax.numpy as jnp
import numpy as np
import padded
import pytest

from jaxppo import lm
from jaxppo._backends import backend
from jaxppo._backends.transformer_tuning import even_budget
from jaxppo._devices import sharding
from jaxppo.lm.data.tokenizer import pad
from jaxppo.lm.models import LanguagePolicy
from jaxppo.lm.models.completions import Rows
from jaxppo.lm.models.lora import init_adapters
from jaxppo.lm.models.packing import Packing
from jaxppo.types import Trajectory, Variables


def shuffled_groups(seed, prompts=4, group=3, time=24):
    """Prompts of 1 to 24 tokens, some with one opening, and untrained stretches after them."""
    random = np.random.default_rng(seed)
    opening = random.integers(33, size=18).tolist()
    texts = [opening + random.integers(33, size=n).tolist() for n in (6, 1)] + [[7]]
    texts += [random.integers(33, size=random.integers(2, 24)).tolist() for _ in range(prompts - 3)]
    rows = random.permutation(prompts * group) // group
    context = dict(
        zip(("tokens", "mask"), pad([texts[x] for x in rows], 24, left=True), strict=True)
    )
    tokens = random.integers(33, size=(len(rows), time), dtype=np.int32)
    tokens[:, :2] = 5  # Completions too may begin alike.
    exists = np.arange(time) < random.integers(1, time + 1, size=(len(rows), 1))
    mask = exists & (random.random(tokens.shape) < 0.8)
    mask[1] = False
    return as_trajectory(context, tokens, exists, mask)


def long_and_short(seed, together):
    """Up to 140 tokens, though most have few. Rows of any length share a prompt. Some are empty."""
    random = np.random.default_rng(seed)
    prompts = [random.integers(33, size=n).tolist() for n in (1, 2, 5, 9, 20)]
    prompts.append([*prompts[3], 1, 2])
    chosen = random.integers(len(prompts), size=32 // together).repeat(together)
    context = dict(
        zip(("tokens", "mask"), pad([prompts[x] for x in chosen], 20, left=True), strict=True)
    )
    lengths = random.integers(1, 8, size=32)
    long = random.permutation(32)[: (2, 7, 0)[seed]]
    lengths[long] = random.integers(30, 121, size=len(long))
    lengths[long[:1]] = 120
    exists = np.arange(120) < lengths[:, None]
    exists[[4, 5, 9]] = False
    return as_trajectory(context, random.integers(33, size=(32, 120), dtype="i4"), exists, exists)


def as_trajectory(context, tokens, exists, mask):
    context |= {"completion_tokens": tokens, "completion_mask": exists}
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Trajectory))
    return Trajectory(**blank | {"action": tokens * mask, "mask": mask, "context": context})


@pytest.mark.parametrize(
    ("family", "budget", "lora", "remat", "platform", "shards"),
    [
        ("gemma3_text", 192, None, False, "cpu", None),
        ("mistral", 64, None, False, "cpu", None),
        ("gpt2", 1, None, True, "cpu", None),
        ("qwen3", 128, lm.LoRA(2), False, "gpu", None),
        ("qwen2", 64, lm.LoRA(2), False, "cpu", 2),
        ("qwen2", 96, None, True, "gpu", 4),
        ("gemma3_text", 96, None, False, "gpu", None),
        ("mistral", 64, lm.LoRA(2), True, "fused", 2),
    ],
)
def test_values_and_gradients_equal_the_padded_paths(
    tiny, family, budget, lora, remat, platform, shards
):
    model, base = tiny(family)
    model = dataclasses.replace(model, remat=remat)
    policy = LanguagePolicy(
        model=model, temperature=0.7, lora=lora, critic="shared", source="", budget=budget
    )
    assert_equals_padded(policy, base, list(map(shuffled_groups, range(4))), platform, shards)


@pytest.mark.parametrize(
    ("family", "budget", "together", "path"),
    [("gemma3_text", 256, 1, "fused"), ("qwen2", 1, 2, "fused"), ("mistral", 1, 1, "gpu")],
)
def test_rows_in_buckets_of_several_lengths_equal_the_padded_paths(
    tiny, family, budget, together, path
):
    model, base = tiny(family)
    policy = LanguagePolicy(
        model=dataclasses.replace(model, max_length=140),
        **{"temperature": 0.7, "critic": "shared", "source": ""},
        **{"budget": budget, "together": together},
    )
    batches = [long_and_short(seed, together) for seed in range(3)]
    with fused_kernel.on("gpu"):
        rows = Rows(batches[0].context, batches[0].action, batches[0].mask)
        (_, short), *_, (_, long) = buckets = policy.pack(Variables({}), rows).packing.buckets
    assert short < long == 140
    assert sum(count for count, _ in buckets) < 32
    assert_equals_padded(policy, base, batches, path)


def assert_equals_padded(policy, base, batches, path, shards=None):
    model, lora, actor, random = policy.model, policy.lora, base, np.random.default_rng(0)
    if lora:
        shapes = jax.eval_shape(lambda: init_adapters(lora, model, jax.random.key(0)))
        actor = jax.tree.map(lambda x: random.normal(0, 0.05, x.shape).astype("f"), shapes)
    head = {"kernel": random.normal(size=model.width).astype("f"), "bias": np.float32(0.5)}
    variables = Variables({"actor": actor, "critic": {"head": head}}, frozen={"reference": base})
    weights = random.normal(size=(3, *batches[0].mask.shape)).astype("f")

    def plain(params, rows):
        context, actor = rows.context, policy.actor(variables.replace(params=params))
        hidden, *statistics = padded.read(
            model, actor, context, context["completion_tokens"], context["completion_mask"], 0.7
        )
        value = hidden @ params["critic"]["head"]["kernel"] + params["critic"]["head"]["bias"]
        values = jnp.stack([*statistics, value]) * rows.mask
        return (values * weights).sum(), values

    def packed(variables, rows):
        def loss(now, mask):
            values = jnp.stack([now.log_prob, now.entropy, now.value])
            scored = mask.any(axis=1).reshape(-1, policy.together)
            found = {
                "values": values,
                "seen": mask.astype(int),
                "micro_batches": scored.any(axis=1) * 1,
            }
            return (values * weights).sum(), found

        return policy.micro_batched_gradient(variables, rows, loss)

    placed = variables
    if shards:
        placed = jax.device_put(
            variables, sharding.by_parameter(variables, sharding.make_mesh(4, shards))
        )
    plain, packed = jax.jit(jax.grad(plain, has_aux=True)), jax.jit(packed)
    expected = [jax.device_get(plain(variables.params, rows)) for rows in batches]
    with fused_kernel.on(path):
        results = [jax.device_get(packed(placed, rows)) for rows in batches]
    for rows, answer, (gradient, found) in zip(batches, expected, results, strict=True):
        np.testing.assert_array_equal(found["seen"], rows.mask)
        assert found["micro_batches"].max() == 1
        chex.assert_tree_all_finite(gradient)
        chex.assert_trees_all_close((gradient, found["values"]), answer, atol=2e-3, rtol=1e-3)


def test_a_prompt_and_an_opening_take_their_slots_once():
    opening = list(range(20))
    first, second = [*opening, 30, 31], [*opening, 32]
    rows = [[*first, 1, 2, 3], [*second, 4], [9] * 5, [*first, 5, 6], []]
    tokens, mask = pad(rows, 26, left=False)
    sharable = np.array([22, 21, 2, 22, 0])

    def count(budget):
        packing = Packing.of(
            jnp.array(tokens), mask.sum(axis=1), sharable, budget=budget, mesh=None
        )
        slots = packing.fold(lambda total, batch: total + batch.slots.max() + 1, np.int32(0))
        return int(slots), float(packing.real_share())

    distinct = 20 + (2 + 3 + 2) + (1 + 1) + 5
    assert count(64) == (distinct, distinct / 64)
    assert count(26)[1] == distinct / (2 * 32)


@pytest.mark.parametrize(
    ("totals", "size"), [([900], 1024), ([4000], 4096), ([4200], 2304), ([1000, 3000], 1664)]
)
def test_an_accelerator_gets_the_micro_batch_size_that_wastes_least(totals, size):
    """In the last case, 3 x (1,664 + 1,024) is just under 2 x (3,072 + 1,024)."""
    with backend.assume("gpu"):
        assert even_budget(4096, totals, gap=100) == size
