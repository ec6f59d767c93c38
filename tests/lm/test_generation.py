import os
import subprocess
import sys
from pathlib import Path

import fused_kernel
import jax
import numpy as np
import padded
import pytest
from stage_runs import disturbed

from jaxppo.lm import LoRA
from jaxppo.lm.data.tokenizer import pad
from jaxppo.lm.models import head
from jaxppo.lm.models.generation import generate
from jaxppo.lm.models.lora import attach, init_adapters
from jaxppo.lm.models.token_sampling import sample

KEY = jax.random.key(0)
PROMPTS = [[5, 9, 0, 7, 3], [4], [2, 2, 8, 1, 6, 7, 30, 12]]


def greedy(model, params, prompts, length, stop_tokens=()):
    batch = pad(prompts, length, left=True)
    options = {"max_new_tokens": 5, "temperature": 0.0, "stop_tokens": stop_tokens}
    return jax.device_get(generate(model, params, *batch, KEY, **options)[0])


@pytest.fixture(scope="module")
def counter(tiny):
    """A model that follows token t with t - 1: no layer adds anything, and the head shifts."""
    model, params = tiny("llama")
    params = jax.tree.map(np.zeros_like, params)
    params["norm"]["scale"][:] = 1
    params["embedding"][:16] = np.eye(16)
    params["unembedding"][:15] = np.eye(16)[1:]
    return model, params


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "gemma3_text"])
def test_greedy_equals_a_plain_loop_without_cache_or_padding(tiny, family):
    model, params = tiny(family)
    batched, alone = greedy(model, params, PROMPTS, 8), greedy(model, params, PROMPTS[1:2], 1)
    np.testing.assert_allclose(alone.log_prob[0], batched.log_prob[1], atol=1e-4)

    @jax.jit
    def log_probs(tokens, mask):
        hidden = padded.hidden_states(model, params, tokens, mask)
        return jax.nn.log_softmax(head.logits(model, params, hidden))[0]

    for row, prompt in enumerate(PROMPTS):
        sequence = list(prompt)
        for step in range(5):
            log_p = np.asarray(log_probs(*pad([sequence], 12, left=False)))[len(sequence) - 1]
            sequence.append(log_p.argmax())
            assert batched.tokens[row, step] == sequence[-1]
            assert batched.log_prob[row, step] == pytest.approx(log_p.max(), abs=1e-4)


def test_scoring_a_sample_again_gives_its_log_probs_and_hidden_states(tiny):
    model, params = tiny("llama")
    prompts = pad(PROMPTS * 4, 8, left=True)
    options = {"max_new_tokens": 6, "temperature": 0.7, "stop_tokens": (0, 1, 2, 3, 4)}
    critic = {"kernel": np.arange(model.width, dtype="f"), "bias": np.float32(0.5)}
    out, _ = generate(model, params, *prompts, KEY, critic=critic, **options)
    context = {"tokens": prompts[0], "mask": prompts[1]}
    score = jax.jit(lambda *x: padded.read(model, params, context, *x, 0.7))
    (hidden, log_prob, _), out = jax.device_get((score(out.tokens, out.mask), out))
    assert 0 < out.finished.sum() < 12
    np.testing.assert_allclose(log_prob[out.mask], out.log_prob[out.mask], atol=1e-4)
    value = hidden @ critic["kernel"] + critic["bias"]
    np.testing.assert_allclose(value[out.mask], out.value[out.mask], atol=1e-3)
    assert len({tuple(row) for row in out.tokens[::3]}) > 1


def test_the_mask_runs_through_any_stop_token_even_one_that_is_also_the_padding(counter):
    out = greedy(*counter, [[3], [9], [15], [0, 5]], 2, stop_tokens=(0, 8))
    assert out.tokens.tolist() == [
        [2, 1, 0, 0, 0],
        [8, 0, 0, 0, 0],
        [14, 13, 12, 11, 10],
        [4, 3, 2, 1, 0],
    ]
    assert out.mask.astype(int).tolist() == [[1, 1, 1, 0, 0], [1, 0, 0, 0, 0], [1] * 5, [1] * 5]
    assert out.finished.tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("firsts", "batch_size", "computed"),
    [
        ([3, 1], None, 2 * 3),
        ([2] * 7 + [12], None, 8 * 2 + 4 * 10),  # The one that is left goes on in half the slots.
        (
            [9, 1, 2, 3, 3],
            2,
            2 * 9,
        ),  # One slot serves the last four, while the other has the first.
    ],
)
def test_rows_that_have_stopped_free_their_slots(counter, firsts, batch_size, computed):
    batch = pad([[first] for first in firsts], 1, left=True)
    options = {
        "max_new_tokens": 50,
        "temperature": 0.0,
        "stop_tokens": (0,),
        "batch_size": batch_size,
    }
    out, slots = generate(*counter, *batch, KEY, **options)
    assert out.mask.sum(axis=1).tolist() == firsts
    assert slots == computed


@pytest.mark.parametrize(
    "options",
    [{"group_size": 4}, {"group_size": 4, "batch_size": 9, "budget": 1}, {"batch_size": 8}],
)
def test_groups_refills_and_a_changing_cache_change_no_sample(tiny, options):
    model, params = tiny("qwen3")
    texts = [*PROMPTS, [5, 9, 0, 1], [5, 9, 0, 7, 3, 1], [8, 8]]
    prompts = pad([text for text in texts for _ in range(4)], 8, left=True)
    context = {"tokens": prompts[0], "mask": prompts[1]}
    keys, usual = jax.random.split(KEY, 24), {"max_new_tokens": 66, "stop_tokens": (3,)}
    out = jax.device_get(generate(model, params, *prompts, keys, **usual, **options)[0])
    log_prob = jax.jit(lambda *x: padded.read(model, params, context, *x)[1])(out.tokens, out.mask)
    np.testing.assert_allclose(log_prob[out.mask], out.log_prob[out.mask], atol=1e-4)
    assert out.mask.sum(axis=1).min() < 10 and not out.finished.all()
    for row in range(0, 24, 5):
        alone, _ = generate(model, params, *(x[row : row + 1] for x in (*prompts, keys)), **usual)
        np.testing.assert_array_equal(alone.tokens[0], out.tokens[row])


@pytest.mark.parametrize(
    ("family", "lora", "path", "options"),
    [
        ("mistral", LoRA(2, targets=("value", "gate")), "cpu", {"batch_size": 8, "group_size": 2}),
        ("gemma3_text", LoRA(2), "fused", {"batch_size": 9, "group_size": 4, "budget": 1}),
        ("phi3", None, "gpu", {}),
    ],
)
def test_a_window_holds_through_refills_and_the_tail(tiny, family, lora, path, options):
    model, params = tiny(family)
    if lora:
        params = attach(lora, params, disturbed(init_adapters(lora, model, KEY), 0.05))
    texts = [*PROMPTS, [5, 9], list(range(1, 12)), [8, 8, 1]]
    prompts = pad([text for text in texts for _ in range(4)], 11, left=True)
    context, stops = {"tokens": prompts[0], "mask": prompts[1]}, (3, 4, 5)
    with fused_kernel.on(path):
        out, computed = jax.device_get(
            generate(model, params, *prompts, KEY, max_new_tokens=24, stop_tokens=stops, **options)
        )
    log_prob = jax.jit(lambda *x: padded.read(model, params, context, *x)[1])(out.tokens, out.mask)
    np.testing.assert_allclose(out.log_prob, log_prob * out.mask, atol=2e-4)
    first_stop = np.c_[np.isin(out.tokens, stops)[:, :-1], np.ones(24)].argmax(axis=1)
    np.testing.assert_array_equal(out.length, first_stop + 1)
    assert out.length.min() < 3 and out.length.max() > 15
    assert out.length.sum() <= computed < 24 * out.length.max()


@pytest.mark.parametrize("path", ["cpu", "fused"])
@pytest.mark.parametrize(("prompt", "new"), [(1, 1), (128, 1), (126, 3)])
def test_one_row_may_be_as_short_or_as_long_as_the_model_allows(tiny, prompt, new, path):
    model, params = tiny("gpt2")
    context = {"tokens": np.arange(prompt)[None] % 33, "mask": np.ones((1, prompt), bool)}
    with fused_kernel.on(path):
        out, _ = generate(model, params, *context.values(), KEY, max_new_tokens=new)
    log_prob = jax.jit(lambda *x: padded.read(model, params, context, *x)[1])(out.tokens, out.mask)
    assert out.mask.all()
    np.testing.assert_allclose(out.log_prob, log_prob, atol=1e-4)


def test_more_positions_than_the_model_has_are_refused(tiny):
    with pytest.raises(ValueError, match="129 positions, but the model has 128"):
        generate(*tiny("gpt2"), *pad([[1] * 128], 128, left=True), KEY, max_new_tokens=2)


def test_samples_follow_the_softmax_across_blocks():
    chances = {0: 0.1, 255: 0.2, 256: 0.3, 257: 0.15, 599: 0.25}
    logits = np.full((20_000, 600), -np.inf, np.float32)
    logits[:, list(chances)] = 50 + np.log(list(chances.values()))
    tokens, log_prob = jax.device_get(jax.jit(sample)(logits, jax.random.split(KEY, 20_000)))
    np.testing.assert_allclose(np.exp(log_prob), [chances[token] for token in tokens], atol=1e-5)
    for token, chance in chances.items():
        assert (tokens == token).mean() == pytest.approx(chance, abs=0.012)


SHARDED = """
import sys, jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from jaxppo.lm.models.architecture import read_architecture
from jaxppo.lm.models.generation import generate
from jaxppo.lm.models.weights import load_params

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)
model = read_architecture(sys.argv[1])
split = lambda leaf: NamedSharding(mesh, P(*[None] * (leaf.ndim - 1), "model"))
params = jax.tree.map(lambda x: jax.device_put(x, split(x)), load_params(sys.argv[1], model))
assert params["embedding"].addressable_shards[0].data.shape == (33, 8)
prompts = np.arange(12).reshape(4, 3), np.ones((4, 3), bool)
options = dict(key=jax.random.key(0), max_new_tokens=4, stop_tokens=(0, 1, 2))
placed = jax.device_put(prompts, NamedSharding(mesh, P("data")))
many, _ = generate(model, params, *placed, **options)
one, _ = generate(model, load_params(sys.argv[1], model), *prompts, **options)
assert many.tokens.sharding.spec[0] == ("data", "model")
np.testing.assert_array_equal(many.tokens, one.tokens)
np.testing.assert_allclose(many.log_prob, one.log_prob, atol=1e-5)
"""


def test_sharded_weights_and_rows_give_the_same_samples_and_no_notices(tiny_folder):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command, root = [sys.executable, "-c", SHARDED, tiny_folder("llama")], Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "PyTorch" not in run.stderr
