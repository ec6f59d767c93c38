"""Layers are stacked in programs, and apart in checkpoints and for a user's optimiser."""

import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
import stored_runs
from flax.traverse_util import unflatten_dict
from rlhf_runs import tiny_rlhf
from stage_runs import tiny_stage
from tiny_models import load, write_model

import jaxppo
from jaxppo import lm
from jaxppo._backends import backend
from jaxppo._store.checkpoint import Checkpoint
from jaxppo.lm.models import sampler
from jaxppo.lm.models.weights import blank_params, tensors

# An optimiser has its own rate, so the config must leave this one at its default.
UNSET = lm.SFTConfig.learning_rate


def program_lengths(folder, lora):
    def lines(function, *inputs):
        return len(jax.jit(function).lower(*inputs).as_text().splitlines())

    with tiny_rlhf(folder, lora=lora, critic="separate").build() as task:
        policy, key = task.learner.policy, jax.random.key(0)
        shapes = task.hooks.footprint.shapes(task)
        variables = jax.eval_shape(lambda: policy.init(key, blank_params))
        state = jax.eval_shape(lambda x: task.learner.init(x, 8), variables)
        rows = shapes.trajectory
        context = {name: rows.context[name] for name in ("tokens", "mask")}
        done = sampler.Completions(rows.action, rows.mask, None, rows.log_prob)
        return {
            "init": lines(lambda key: task.learner.init(policy.init(key, blank_params), 8), key),
            "scoring": lines(
                lambda *x: sampler.score((policy, True, True), *x), variables, context, done
            ),
            "update": lines(task.learner.update, state, rows, key, variables.frozen),
        }


@pytest.mark.parametrize(("lora", "platform"), [(None, "gpu"), (lm.LoRA(2), "cpu")])
def test_no_program_but_decoding_grows_with_depth(lora, platform):
    def at(depth):
        kinds = ["sliding_attention", "full_attention"] * (depth // 2)
        folder = write_model(f"{depth}", "gemma3_text", num_hidden_layers=depth, layer_types=kinds)
        return program_lengths(folder, lora)

    with backend.assume(platform):
        assert at(2) == at(6)


def stored_tensors(run):
    (latest,) = Path(run, "checkpoints", "latest").iterdir()
    return {
        (part.name, name): (x.shape, x.dtype)
        for part in latest.iterdir()
        if (part / "_METADATA").exists()
        for name, x in Checkpoint(latest)._found(part.name).items()
    }


@pytest.mark.parametrize("kind", ["sft", "reward", "dpo", "turns"])
def test_a_checkpoint_has_the_tensors_of_a_released_one(kind):
    shutil.unpack_archive(stored_runs.FOLDER / "format-2" / f"{kind}.zip", "released")
    expected = stored_tensors("released/run")
    assert any("layers.0.attention.query" in name for _, name in expected)
    assert stored_tensors(stored_runs.train(kind, 3).run_dir) == expected


def stop_after_two(progress):
    return progress.iteration == 2


def test_split_layers_are_stored_one_by_one_and_resume_in_another_layout(tiny_folder):
    config = tiny_stage("sft", tiny_folder("qwen2"), passes=2, devices=4, model_shards=4)
    whole = jaxppo.train(config)
    half = jaxppo.train(config.replace(run_dir="run", callbacks=[stop_after_two]))
    (latest,) = Path("run/checkpoints/latest").iterdir()
    stored, trained = Checkpoint(latest).weights_under("params.actor."), half.agent.params["actor"]
    chex.assert_trees_all_equal(stored, {".".join(path): x for path, x in tensors(trained).items()})
    assert stored["layers.1.attention.key.kernel"].shape == (16, 16)
    resumed = jaxppo.train(config.replace(run_dir="run", model_shards=2))
    assert resumed.iterations == whole.iterations > half.iterations
    chex.assert_trees_all_close(resumed.agent.params, whole.agent.params, atol=1e-3)


def test_a_decay_mask_tells_each_layers_matrices_from_its_vectors(tiny_folder):
    def matrices(params):
        return jax.tree.map(lambda x: x.ndim == 2, params)

    only_decay = optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-0.5, matrices))
    fields = {"optimizer": only_decay, "learning_rate": UNSET, "batch_size": 6}
    result = jaxppo.train(tiny_stage("sft", tiny_folder("qwen2"), **fields))
    start = tensors(load(tiny_folder("qwen2"))[1])
    expected = {path: x / 2 if x.ndim == 2 else x for path, x in start.items()}
    chex.assert_trees_all_close(tensors(result.agent.params["actor"]), expected, atol=1e-6)


def test_muon_steps_as_it_does_on_separate_tensors_and_resumes(tiny_folder):
    muon = optax.contrib.muon(1e-2)
    fields = {"optimizer": muon, "max_grad_norm": None, "batch_size": 6, "passes": 3}
    config = tiny_stage("sft", tiny_folder("llama"), learning_rate=UNSET, **fields)
    with config.build() as task:
        state = task.init(jax.random.key(0))
        variables = task.learner.variables(state.learner, state.frozen)
        gradient, _ = jax.jit(task.learner.gradient)(variables, task.collect(state)[1])
    start, gradient = (unflatten_dict(tensors(x["actor"])) for x in (variables.params, gradient))
    steps, _ = jax.jit(lambda x, p: muon.update(x, muon.init(p), p))(gradient, start)

    seen = []
    whole = jaxppo.train(config.replace(callbacks=[lambda x: seen.append(x.agent.params)]))
    expected = jax.tree.map(lambda x, step: x + step, start, steps)
    chex.assert_trees_all_close(unflatten_dict(tensors(seen[0]["actor"])), expected, atol=1e-4)
    halted = config.replace(run_dir="run", callbacks=[stop_after_two])
    assert jaxppo.train(halted).iterations == 2
    chex.assert_trees_all_equal(jaxppo.train(halted).agent.params, whole.agent.params)


def test_an_optimiser_that_replaces_a_tasks_own_sees_layers_too(model):
    fields = {"iterations": 1, "learning_rate": lm.RLHFConfig.learning_rate}
    optimizer = optax.adafactor(1e-2, min_dim_size_to_factor=2)
    expected = jaxppo.train(tiny_rlhf(model, optimizer=optimizer, **fields))
    with tiny_rlhf(model, **fields).build() as task:
        found = jaxppo.train(task.replace(learner=task.learner.replace(optimizer=optimizer)))
    chex.assert_trees_all_close(jaxppo.load(found.run_dir).params, expected.agent.params, atol=1e-6)


def test_a_state_with_the_weights_structure_and_other_leaves_is_stored_as_it_is(tiny):
    norms = jax.tree.map(jnp.linalg.norm, tiny("llama")[1])
    checkpoint = Checkpoint(Path("saved").absolute())
    checkpoint.write({"training": norms}, {}, compact=False)
    chex.assert_trees_all_equal(checkpoint.restore("training", norms), norms)
