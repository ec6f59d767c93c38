"""ONNX Runtime against the agent itself, with weights and statistics that are far from new."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen
from gymnasium import spaces
from menu import Normed
from onnx import version_converter
from onnx_files import session_for
from probes import assert_trees_close, box, tiny
from team_envs import Opposites

import jaxppo
from jaxppo import networks
from jaxppo._python_envs.spaces import flat, mask_size, stack
from jaxppo.cli import main
from jaxppo.masked import Moments
from jaxppo.networks import CNN, GRU, LSTM, MLP, MinGRU
from jaxppo.task import Weights

WIDE = spaces.Box(np.float32([0, -5]), np.float32([100, 1]))
IMAGE = spaces.Box(0, 255, (2, 9, 9), np.uint8)
CHOICES = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [-2, 5]])
MIXED = spaces.Dict(
    seen=spaces.Tuple([spaces.Discrete(3, start=2), CHOICES, spaces.MultiBinary(3)]),
    image=IMAGE,
    secret=box(2),
)
JOINT = spaces.Dict(b=WIDE, a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary((2, 2))]))
CASES = {
    "mlp": (spaces.Box(-50, 50, (2, 3), np.float64), WIDE, {}),
    "large": (spaces.Box(0, 2**40, (2,), np.int64), spaces.Discrete(9), {}),
    "squashed": (box(3), WIDE, {"squash_actions": True, "state_dependent_std": True}),
    "whole": (box(), spaces.Box(0, 9, (2, 2), np.int64), {"network": MLP((5,), "elu")}),
    "layer norm": (box(3), WIDE, {"network": MLP((5, 4), "silu", layer_norm=True)}),
    "gelu": (box(3), spaces.Discrete(20, start=-3), {"network": MLP((5,), "gelu")}),
    "cnn": (IMAGE, CHOICES, {"network": CNN((6,), "silu", ((3, 3, 2), (2, 2, 1)))}),
    "gru": (MIXED, JOINT, {"network": GRU(5), "critic_only_keys": ("secret",)}),
    "lstm": (box(3), spaces.MultiBinary(4), {"network": LSTM(5), "shared_trunk": True}),
    "mingru": (box(3), WIDE, {"network": MinGRU(5)}),
    "own": (box(3), spaces.Discrete(3), {"network": Normed()}),
    "observed mask": (
        spaces.Dict(x=box(3), action_mask=spaces.Box(0, 1, (3,), np.int8)),
        spaces.MultiBinary(3),
        {},
    ),
}


def agent_for(observation_space, action_space, masked=False, kind=networks.ActorCritic, **settings):
    policy = kind(observation_space, action_space, **settings)
    shapes, random = jax.eval_shape(policy.init, jax.random.key(0)), np.random.default_rng(0)
    params = jax.tree.map(lambda x: random.normal(0, 0.4, x.shape).astype("f4"), shapes.params)
    stats = jax.tree.map(lambda x: random.uniform(1, 9, x.shape).astype(x.dtype), shapes.stats)
    return jaxppo.Agent(policy, Weights(params, stats, Moments.empty()), masked=masked)


@pytest.mark.parametrize("case", CASES)
def test_the_graph_acts_as_the_agent_does(case):
    space, action_space, settings = CASES[case]
    size = mask_size(action_space) * (case != "observed mask")
    agent = agent_for(space, action_space, bool(size), **settings)
    session = session_for(jaxppo.export_onnx(agent, "policy.onnx"))
    inputs = onnx.load("policy.onnx").graph.input
    names = [x.name for x in inputs]
    assert not any("secret" in name for name in names)
    space.seed(0)
    for rows in (1, 30):
        memory = None
        theirs = {
            x.name: np.zeros((rows, x.type.tensor_type.shape.dim[1].dim_value), "f4")
            for x in inputs
            if x.name == "memory"
        }
        for step in range(3):
            seen = stack(space, [space.sample() for _ in range(rows)])
            mask = np.add.outer(range(rows), range(size)) % 3 != step if size else None
            action, memory = agent.step(seen, memory, action_mask=mask)
            parts = jax.tree.leaves_with_path({"observation": seen})
            given = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in parts}
            given = {k: x.astype("f4") if x.dtype.kind == "f" else x for k, x in given.items()}
            given |= {"action_mask": mask, **theirs}
            results = session.run(None, {name: given[name] for name in names})
            if memory:
                theirs = {"memory": results.pop()}
            for result, expected in zip(results, flat(action_space, action), strict=True):
                np.testing.assert_allclose(result, expected, 1e-4, 1e-4, strict=True)


def test_a_bfloat16_agent_is_written_in_float32():
    settings = {"network": MinGRU(5, MLP((4,), "silu"))}
    low = agent_for(box(3), WIDE, dtype="bfloat16", **settings)
    jaxppo.export_onnx(low, "low.onnx")
    jaxppo.export_onnx(agent_for(box(3), WIDE, **settings), "full.onnx")
    assert Path("low.onnx").read_bytes() == Path("full.onnx").read_bytes()
    assert low.policy.settings["dtype"] == "bfloat16"


def test_the_command_exports_a_kept_checkpoint_and_keeps_other_files(capsys):
    config = tiny(run_dir="run", keep_every=1, total_steps=128)
    jaxppo.train(config)
    Path("mine.onnx").write_text("mine")
    assert main(["export", "run", "mine.onnx"]) == main(["export", "run", "policy.pt"]) == 1
    assert "jaxppo did not write it" in capsys.readouterr().err
    assert Path("mine.onnx").read_text() == "mine"
    seen = np.random.default_rng(0).normal(size=(200, 4)).astype("f4") / 10
    for checkpoint in (1, "latest"):
        assert main(["export", "run", "new/policy.onnx", "--checkpoint", str(checkpoint)]) == 0
        session = session_for("new/policy.onnx")
        (action,) = session.run(["action"], {"observation": seen})
        np.testing.assert_array_equal(action, jaxppo.load("run", checkpoint).act(seen))


class Peeks(networks.ActorCritic):
    def read_out(self, variables, features, observation, action_mask):
        features = features | {"actor": features["actor"] + observation["secret"][:, :1]}
        return super().read_out(variables, features, observation, action_mask)


class AsksTheCritic(networks.ActorCritic):
    def read_out(self, variables, features, observation, action_mask):
        features = features | {"actor": features["critic"]}
        return super().read_out(variables, features, observation, action_mask)


class Remembers(networks.ActorCritic):
    """Its memory has several shapes and types, is not zero at first, and is partly never read."""

    independent_steps = False

    def blank_memory(self, rows):
        whole = jnp.full(rows, -(2**24) - 1), jnp.zeros((rows, 1), bool)
        return [jnp.ones((rows, 2, 3)), jnp.zeros((rows, 3)), *whole, jnp.zeros((rows, 50))]

    def decide(self, variables, observation, memory=None, action_mask=None):
        x = observation["x"]
        frames, delayed, count, flag, unread = memory or self.blank_memory(x.shape[0])
        seen = observation | {"x": x + frames.sum(1) + count[:, None] % 3 + flag}
        plain = networks.ActorCritic(self.observation_space, self.action_space, **self.settings)
        frames = jnp.stack([frames[:, 1], delayed], 1)
        memory = [frames, x, count - 1, ~flag, jnp.sort(unread)]
        return plain.decide(variables, seen).replace(memory=memory)


class RemembersASecret(Remembers):
    def decide(self, variables, observation, memory=None, action_mask=None):
        decision = super().decide(variables, observation, memory)
        frames, _, *rest = decision.memory
        return decision.replace(memory=[frames, observation["secret"], *rest])


@pytest.mark.parametrize(
    ("kind", "network", "keys", "memory_size"),
    [
        (Peeks, MLP((4,)), ["secret", "x"], 0),
        (AsksTheCritic, GRU(4), ["secret", "unused", "x"], 4),
        (Remembers, MLP((4,)), ["x"], 6 + 3 + 2 + 1 + 1),
        (RemembersASecret, MLP((4,)), ["secret", "x"], 6 + 3 + 2 + 1 + 1),
    ],
)
def test_the_inputs_are_all_that_a_users_policy_reads(kind, network, keys, memory_size):
    space = spaces.Dict(secret=box(3), unused=box(3), x=box(3))
    settings = {"network": network, "critic_only_keys": ("secret", "unused")}
    agent = agent_for(space, spaces.Box(-np.inf, np.inf, (2,)), kind=kind, **settings)
    session = session_for(jaxppo.export_onnx(agent, "policy.onnx"))
    memory, theirs = None, [np.zeros((2, memory_size), "f4")] * bool(memory_size)
    names = [f"observation.{key}" for key in keys] + ["memory"] * len(theirs)
    assert [x.name for x in onnx.load("policy.onnx").graph.input] == names
    for values in np.random.default_rng(0).uniform(-1, 1, (4, 3, 2, 3)).astype("f4"):
        seen = dict(zip(space, values, strict=True))
        expected, memory = agent.policy.act(agent.variables, seen, memory)
        given = dict(zip(names, [*map(seen.get, keys), *theirs], strict=True))
        action, *theirs = session.run(None, given)
        np.testing.assert_allclose(action, expected, 1e-4, 1e-4)


def test_a_restart_clears_its_own_row_of_a_memory_of_any_shape():
    agent = agent_for(spaces.Dict(x=box(3)), spaces.Discrete(2), kind=Remembers)
    seen = {"x": np.ones((2, 3), "f4")}
    memory = agent.step(seen)[1]
    cleared = [x.at[0].set(False) for x in memory]
    restarted = agent.step(seen, memory, restart=[True, False])
    jax.tree.map(np.testing.assert_array_equal, restarted, agent.step(seen, cleared))


def test_an_agent_that_acts_on_the_global_state_is_refused():
    with tiny(env=Opposites, agent_groups="spaces", central_critic=True).build() as task:
        plain = task.policy
        policy = AsksTheCritic(plain.observation_space, plain.action_space, **plain.settings)
        task = task.replace(policy=policy)
        variables = policy.init(jax.random.key(0))
        team = task.hooks.make_agent(Weights(variables.params, variables.stats, Moments.empty()))
    with pytest.raises(ValueError, match="global_state"):
        jaxppo.export_onnx(team, "policy.onnx")


@pytest.mark.parametrize("case", CASES)
def test_a_graph_converts_to_an_older_operator_set(case):
    space, action_space, settings = CASES[case]
    agent = agent_for(space, action_space, **settings)
    model = onnx.load(jaxppo.export_onnx(agent, "policy.onnx"))
    onnx.save(version_converter.convert_version(model, 13), "older.onnx")
    onnx.checker.check_model("older.onnx", full_check=True)
    given = {}
    for x in model.graph.input:
        shape = 2, *(size.dim_value for size in x.type.tensor_type.shape.dim[1:])
        given[x.name] = np.ones(
            shape, onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
        )
    results = (session_for(name).run(None, given) for name in ("policy.onnx", "older.onnx"))
    assert_trees_close(*results)


def agent_that_applies(function):
    class Applies(linen.Module):
        def __call__(self, x):
            return function(x)

    return agent_for(box(6), spaces.Box(-np.inf, np.inf, (2,)), network=Applies())


@pytest.mark.parametrize(
    "function",
    [lambda x: x.reshape(-1, 2, 3).reshape(-1, 6, order="F"), lambda x: x + x.sum(())],
    ids=["columns first", "a sum over no axes"],
)
def test_an_operations_rare_options_are_kept(function):
    agent, seen = agent_that_applies(function), np.linspace(-1, 1, 18, dtype="f4").reshape(3, 6)
    session = session_for(jaxppo.export_onnx(agent, "policy.onnx"))
    (action,) = session.run(None, {"observation": seen})
    np.testing.assert_allclose(action, agent.act(seen), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sort(1), "operation 'sort'"),
        (jax.checkpoint(jax.lax.lgamma), "operation 'lgamma'"),
    ],
)
def test_an_operation_without_a_translation_is_named(function, message):
    with pytest.raises(ValueError, match=message):
        jaxppo.export_onnx(agent_that_applies(function), "policy.onnx")
    assert not Path("policy.onnx").exists()
