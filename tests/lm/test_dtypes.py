"""What `dtype` chooses, what stays exact in bfloat16, and the pass that one step saves."""

import json
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_runs
from rlhf_runs import first_rollout, tiny_rlhf
from stage_runs import tiny_stage
from tiny_models import load

import jaxppo
from jaxppo import lm
from jaxppo._backends import backend
from jaxppo.lm.models import sampler
from jaxppo.lm.models.weights import tensors


def built(config, platform):
    with backend.assume(platform), config.build() as task:
        return task.learner.policy.model.compute_dtype


def loaded(platform):
    with backend.assume(platform):
        return jaxppo.load("run", model="model")._sampler.policy.model.compute_dtype


def assert_keeps(config, own):
    """`config` has dtype="auto", and its run_dir a run in `own`."""
    other = "float32" if own == "bfloat16" else "bfloat16"
    assert built(config, "cpu") == built(config, "gpu") == own
    assert built(config.replace(dtype=own), "cpu") == own
    with pytest.raises(ValueError, match=f"dtype is '{other}', but the run .* has '{own}'"):
        jaxppo.train(config.replace(dtype=other))


@pytest.mark.parametrize("stage", ["rlhf", "sft", "reward", "dpo"])
def test_auto_follows_the_device(model, stage):
    config = tiny_rlhf(model) if stage == "rlhf" else tiny_stage(stage, model)
    assert [built(config, x) for x in ("cpu", "gpu", "tpu")] == ["float32", "bfloat16", "bfloat16"]
    assert built(config.replace(dtype="float32"), "gpu") == "float32"
    assert built(config.replace(dtype="bfloat16"), "cpu") == "bfloat16"


@pytest.mark.parametrize(
    ("first", "then", "own"), [("cpu", "gpu", "float32"), ("gpu", "cpu", "bfloat16")]
)
def test_a_run_keeps_its_dtype_on_another_device(first, then, own):
    for iterations, platform in enumerate((first, then), 1):
        config = stored_runs.stage("sft", iterations)
        with backend.assume(platform):
            assert jaxppo.train(config).iterations == iterations
        assert_keeps(config, own)
        assert (loaded("cpu"), loaded("gpu")) == ("float32", own)


@pytest.mark.parametrize(
    ("archive", "own"),
    [("format-2/sft", "float32"), ("format-2/sft", "bfloat16"), ("format-1/rlhf", "bfloat16")],
)
def test_a_run_from_before_auto_resumes_in_its_own_dtype(archive, own):
    shutil.unpack_archive(stored_runs.FOLDER / f"{archive}.zip")
    record = json.loads(Path("run/run.json").read_text())
    assert record["config"]["dtype"] == "float32" and "dtype" not in record["agent"]
    record["config"]["dtype"] = own
    Path("run/run.json").write_text(json.dumps(record))
    config = stored_runs.KINDS[Path(archive).name](3)
    assert loaded("cpu") == loaded("gpu") == own
    assert_keeps(config, own)
    assert jaxppo.train(config).iterations == 3
    assert_keeps(config, own)
    assert loaded("gpu") == own


def test_a_task_built_without_its_run_dir_resumes_an_older_run_only_in_the_same_dtype():
    config = stored_runs.stage("sft", 1)
    jaxppo.train(config.replace(dtype="float32"))
    record = json.loads(Path("run/run.json").read_text())
    del record["agent"]["dtype"]
    Path("run/run.json").write_text(json.dumps(record))

    def resume(dtype):
        with config.replace(run_dir=None, passes=2, dtype=dtype).build() as task:
            return jaxppo.train(task.replace(run_dir="run"))

    with pytest.raises(ValueError, match="dtype"):
        resume("bfloat16")
    assert resume("float32").iterations == 2


@pytest.mark.parametrize("lora", [None, lm.LoRA(2)])
def test_frozen_matrices_are_bfloat16_and_trained_weights_start_exact(model, lora):
    with tiny_stage("dpo", model, lora=lora, dtype="bfloat16").build() as task:
        variables = task.new_variables(jax.random.key(0))
    files = tensors(load(model)[1])
    rounded = {path: x.astype(jnp.bfloat16) if x.ndim == 2 else x for path, x in files.items()}
    chex.assert_trees_all_equal(tensors(variables.frozen["reference"]), rounded, strict=True)
    assert {x.dtype.name for x in jax.tree.leaves(variables.params)} == {"float32"}
    if not lora:
        chex.assert_trees_all_equal(tensors(variables.params["actor"]), files)


@pytest.mark.parametrize("stage", ["sft", "reward"])
def test_an_export_adds_the_adapters_to_the_files_unrounded_weights(model, judge, stage):
    folder, head = (model, "language") if stage == "sft" else (judge, "score")
    lora = lm.LoRA(2, alpha=4, targets="value")
    result = jaxppo.train(tiny_stage(stage, folder, lora=lora, dtype="bfloat16", run_dir="run"))
    files, trained = tensors(load(folder, head=head)[1]), tensors(result.agent.params["actor"])
    value = "layers", "0", "attention", "value"
    change = 2 * trained.pop((*value, "lora_up")) @ trained.pop((*value, "lora_down"))
    expected = files.pop((*value, "kernel")) + change
    assert abs(change).max() > 1e-3
    for path in [x for x in trained if x[0] == "token_rows"]:
        files[path[1:]] = files[path[1:]].copy()
        files[path[1:]][0] += trained.pop(path)[0]  # The end token's.
    for name, agent in {"trained": result.agent, "loaded": jaxppo.load("run")}.items():
        exported = tensors(load(agent.save_pretrained(name), head=head)[1])
        np.testing.assert_allclose(exported.pop((*value, "kernel")), expected, atol=1e-6)
        chex.assert_trees_all_equal(exported, files | trained, strict=True)


@pytest.fixture
def rescored(monkeypatch):
    """For each rollout, whether the policy's own log-probs were computed again."""
    flags, scoring = [], sampler.Sampler.scoring

    def watched(self, with_reference):
        flags.append(self.scores_again)
        return scoring(self, with_reference)

    monkeypatch.setattr(sampler.Sampler, "scoring", watched)
    return flags


def test_one_step_needs_no_second_scoring_for_a_ratio_of_1_and_the_same_gradient(model, rescored):
    fields = {"algorithm": "grpo", "group_size": 4, "epochs": 1, "minibatches": 1}
    fields |= {"optimizer": optax.sgd(1.0), "learning_rate": lm.RLHFConfig.learning_rate}
    config = tiny_rlhf(model, dtype="bfloat16", **fields)
    task, variables, rows, _ = first_rollout(config, disturb=0.05)
    assert set(rescored) == {False}

    def step(learner, rows):
        inputs = learner.init(variables, 8), rows, jax.random.key(0), variables.frozen
        state, metrics = jax.jit(learner.update)(*inputs)
        return jax.tree.map(np.subtract, state.params, variables.params), metrics

    again = jax.jit(task.learner.policy.evaluate)(variables, rows).log_prob
    plain = {name: x for name, x in rows.extras.items() if name != "sampled_in"}
    expected, _ = step(task.learner, rows.replace(log_prob=again, extras=plain))
    # A CPU's decoding may round as its learner does, and a card's does not.
    found, metrics = step(task.learner, rows.replace(log_prob=rows.log_prob + 0.3 * rows.mask))
    assert metrics["policy/kl"] == metrics["policy/clip_fraction"] == 0
    assert optax.tree.norm(expected) > 1e-3
    chex.assert_trees_all_close(found, expected, atol=1e-6)

    stale = rows.replace(
        log_prob=again + 0.3 * rows.mask, extras=plain | {"sampled_in": 1 + 0 * rows.action}
    )
    assert step(task.learner, stale)[1]["policy/kl"] == pytest.approx(np.exp(-0.3) - 0.7, abs=0.01)


@pytest.mark.parametrize(("epochs", "minibatches"), [(2, 1), (1, 2)])
def test_two_steps_score_the_policy_again(model, rescored, epochs, minibatches):
    config = tiny_rlhf(model, dtype="bfloat16", epochs=epochs, minibatches=minibatches)
    task, variables, rows, _ = first_rollout(config, disturb=0.05)
    assert set(rescored) == {True} and "sampled_in" not in rows.extras
    again = jax.jit(task.learner.policy.evaluate)(variables, rows).log_prob
    np.testing.assert_allclose(rows.log_prob * rows.mask, again, atol=1e-5)


def test_a_reference_is_exported_as_its_files_have_it(model):
    agent = jaxppo.train(tiny_rlhf(model, dtype="bfloat16", iterations=1)).agent
    exported = load(agent.reference.save_pretrained("reference"))[1]
    chex.assert_trees_all_equal(exported, load(model)[1])
