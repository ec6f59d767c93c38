import functools
import re

import jax
import numpy as np
import pytest
from probes import Glimpse, assert_trees_close, tiny
from rlhf_runs import first_rollout, tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import lm, networks
from jaxppo._backends import backend
from jaxppo._devices import sharding
from jaxppo.cli import main
from jaxppo.run import compilation, start


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("policy"), "llama", num_hidden_layers=1)


def on_first_device(tree):
    return sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(tree))


def started(config):
    with config.build() as task:
        return task, *start.begin(config, start.Starter(task), {})[:2]


def test_every_layout_gives_one_devices_gradient(model):
    task, variables, rows, _ = first_rollout(tiny_rlhf(model), disturb=0.05)
    inputs = jax.device_get((variables, jax.jit(task.learner.prepare)(rows)))
    gradient = jax.jit(task.learner.gradient)
    expected = gradient(*inputs)[0]
    for shards in (1, 2, 4):
        mesh = sharding.make_mesh(4, shards)
        places = sharding.by_parameter(inputs[0], mesh), sharding.by_row(mesh)
        assert_trees_close(gradient(*jax.device_put(inputs, places))[0], expected, atol=1e-5)


def test_bytes_on_a_device_fall_with_the_shards_as_a_dry_run_says(model, tmp_path):
    judge = lm.RewardModel(write_model(tmp_path / "judge", "gpt2", labels=["score"], n_layer=1))
    totals = []
    for shards in (1, 2, 4):
        config = tiny_rlhf(model, reward=judge, dtype="bfloat16", devices=4, model_shards=shards)
        task, state, frozen = started(config)
        held = {
            "trained weights": on_first_device(state.learner.params),
            "optimiser": on_first_device(state.learner.optimizer),
            "frozen weights": on_first_device(frozen),
            "reward models": on_first_device(task.collector.scorer.models[judge].params),
        }
        assert held.items() <= jaxppo.dry_run(config).items()
        totals.append(np.array(list(held.values())))
    np.testing.assert_allclose(totals[0] / totals[1:], [[2] * 4, [4] * 4], rtol=0.02)


def test_a_checkpoint_moves_between_layouts():
    config = tiny(run_dir="run", devices=4, model_shards=2, total_steps=128)
    split = jaxppo.train(config)
    whole = jaxppo.train(config.replace(run_dir=None, model_shards=1, total_steps=192))
    assert_trees_close(jaxppo.load("run").params, split.agent.params)
    moved = jaxppo.train(config.replace(model_shards=1, total_steps=192))
    assert_trees_close(moved.agent.params, whole.agent.params, atol=1e-5)
    with pytest.raises(ValueError, match=r"model_shards is 3, but must divide .* 4"):
        jaxppo.train(config.replace(model_shards=3))


def test_no_step_of_a_rollout_waits_for_another_device():
    task, state, _ = started(tiny(devices=4, rollout_steps=24))
    inputs = state.learner.variables(), state.collector, state.key
    program = jax.jit(task.collector.collect).lower(*inputs).compile().as_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{$(.*?)^\}$", program, re.M | re.S))

    def with_callees(name):
        callees = set(re.findall(r"%([\w.-]+)", bodies[name])) & bodies.keys()
        return bodies[name] + "".join(map(with_callees, callees))

    collective = r" (all-|collective-|reduce-scatter)[a-z-]*\("
    per_step = re.findall(r'body=%([\w.-]+).*"known_trip_count":\{"n":"24"', program)
    assert any("tanh" in with_callees(name) for name in per_step)
    assert not any(re.search(collective, with_callees(name)) for name in per_step)
    assert re.search(collective, program)  # The metrics are global.


@pytest.mark.parametrize(("platform", "target"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_an_accelerators_own_code_lowers_for_it(platform, target, model):
    def lowered(function, *inputs):
        return jax.jit(function).trace(*inputs).lower(lowering_platforms=(target,)).as_text()

    with backend.assume(platform):
        network = networks.GRU(8, networks.CNN((8,)))
        task, *inputs = started(tiny(env=Glimpse(), network=network, num_envs=8, devices=4))
        control = lowered(functools.partial(compilation.iterate, task, None), *inputs)
        config = tiny_rlhf(model, dtype="bfloat16", remat=True, devices=4, model_shards=2)
        task, state, frozen = started(config)
        inputs = state.learner, task.hooks.footprint.shapes(task).trajectory, state.key, frozen
        language = lowered(task.learner.update, *inputs)
    # A CPU's code has products in place of convolutions, and barriers in its dense layers.
    assert "stablehlo.convolution" in control
    assert "optimization_barrier" not in control
    for text in (control, language):
        assert "dot_general" in text
        assert "callback" not in text
        assert ("stablehlo.case" in text) == (platform == "tpu")


def test_a_dry_run_reads_no_weights_and_writes_nothing(model, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxppo.lm.models.weights.open_weights", None)
    memory = jaxppo.dry_run(tiny_rlhf(model, max_prompt_tokens=11))
    # Keys and values of 8 rows x 1 layer, in bfloat16, for the longest prompt's 8 tokens + 4.
    heads = first_layer_kv_width(model)
    assert memory["KV cache"] == 2 * 8 * 12 * heads * 2
    lean = jaxppo.dry_run(tiny_rlhf(model, max_prompt_tokens=11, micro_batches=4))
    assert lean["gradients and activations"] < memory["gradients and activations"]

    assert main(["train", "cartpole", "--dry-run", "--network.hidden", "1000", "1000"]) == 0
    printed = capsys.readouterr().out
    assert "491,520 steps, 240 iterations" in printed
    assert re.search(r" 8\.1 MB  trained weights\n +16\.1 MB  optimiser", printed)
    assert not list(tmp_path.iterdir())


def first_layer_kv_width(model):
    architecture = lm.models.architecture.read_architecture(model)
    return architecture.kv_heads * architecture.head_size
