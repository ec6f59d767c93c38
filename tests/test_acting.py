"""Where a policy acts in Python's envs beside an accelerator, for which a CPU device stands in."""

import collections
import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from host_envs import HostCounter, HostMenu
from probes import assert_same_run, assert_trees_close, tiny
from team_envs import Relay

import jaxppo
from jaxppo import networks, rollout
from jaxppo._backends import acting, backend, compiler
from jaxppo.run import display

pytestmark = pytest.mark.four_cpus
SMALL = tiny(env="gymnasium:CartPole-v1")
FRAME = spaces.Box(0, 255, (6, 6, 1), np.uint8)


@pytest.fixture
def card():
    with backend.assume("gpu"):
        yield jax.devices()[0]


@pytest.fixture
def large(monkeypatch, card):
    """Makes every policy count as too large for the host."""
    monkeypatch.setattr(acting, "_MOST_HOST_MULTIPLICATIONS", 0)


def calls_by_device(work, folder):
    """Counts the runs of programs in XLA's own profile."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with jax.profiler.trace(folder, profiler_options=options):
        jax.block_until_ready(work())
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (dict(x.stats) for plane in profile.planes for y in plane.lines for x in y.events)
    runs = {(x["device_ordinal"], x["run_id"]) for x in events if "hlo_module" in x}
    return collections.Counter(device for device, _ in runs)


def test_a_small_policy_steps_and_is_evaluated_without_the_card(card, tmp_path):
    with SMALL.build() as task:
        assert display.plan(task)["acting"] == "on the host's CPU"
        state = task.init(jax.random.key(0))
        variables, key = task.learner.variables(state.learner), state.key
        collect = functools.partial(task.collector.collect, variables, None, key)
        jax.block_until_ready(collect())
        calls = calls_by_device(collect, tmp_path / "rollout")
        agent = task.agent(state)
    # The card scores the finished rollout. The host draws the noise, and acts 16 times.
    assert calls[card.id] == 1
    assert sum(calls.values()) >= 1 + 1 + 16
    scores = []
    calls = calls_by_device(
        lambda: scores.append(jaxppo.evaluate(agent, SMALL.env, 2)), tmp_path / "evaluation"
    )
    assert calls[card.id] <= 3 < scores[0].lengths.max() <= sum(calls.values())


def test_acting_on_the_host_gives_the_same_run_on_two_devices():
    config = SMALL.replace(devices=2, model_shards=2, total_steps=128)
    alone = jaxppo.train(config)
    with backend.assume("gpu"):
        beside = jaxppo.train(config)
    assert beside.history.pop("policy/rollout_kl").max() < 1e-9
    assert_same_run(beside, alone)


def test_the_ratio_starts_at_one_though_the_host_rounds_otherwise(card):
    class Skewed(networks.ActorCritic):
        def read_out(self, variables, features, *rest):
            skew = 50.0 * backend.on_cpu()
            return super().read_out(variables, {k: x + skew for k, x in features.items()}, *rest)

    with SMALL.replace(total_steps=64).build() as task:
        own = task.policy
        policy = Skewed(own.observation_space, own.action_space, **own.settings)
        with pytest.warns(jaxppo.TrainingWarning, match="acted otherwise than the learner"):
            history = jaxppo.train(task.replace(policy=policy)).history
    assert history["policy/rollout_kl"][0] > 0.01
    assert history["policy/initial_kl"][0] < 1e-9


def test_the_choice_follows_the_work_of_a_step(card):
    def on_host(seen, rows, network):
        policy = networks.ActorCritic(seen, spaces.Discrete(6), network=network)
        return rollout.placement_for(policy, rows).host is not None

    joints, screen = spaces.Box(-1, 1, (17,)), spaces.Box(0, 255, (84, 84, 4), np.uint8)
    # 17 x 256 + 256 x 256 + 256 x 6 is 71,424 for each row. The critic does not act.
    assert on_host(joints, 256, networks.MLP((256, 256)))
    assert not on_host(joints, 512, networks.MLP((256, 256)))
    assert not on_host(screen, 8, networks.CNN())


def test_without_a_cpu_back_end_the_card_acts(card, monkeypatch):
    def local_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu.")
        return jax.devices()

    monkeypatch.setattr(jax, "local_devices", local_devices)
    with SMALL.build() as task:
        assert display.plan(task)["acting"] == "on the GPU, for two groups of envs in turn"


def test_the_host_gets_the_cpus_compiler_options(monkeypatch):
    on_cpu = compiler.for_many_calls({}, 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert compiler.for_many_calls({}, 1, on_host=True) == on_cpu != {}
    assert compiler.for_many_calls({}, 1) == {}


def frames():
    """Each env has a space of its own, since it draws its observations from that."""
    return HostMenu(spaces.Box(0, 255, FRAME.shape, np.uint8), spaces.Discrete(3), "info")


def rollouts(config):
    with config.build() as task:
        state, found = task.init(jax.random.key(0)), []
        for _ in range(2):
            state, rows, metrics = task.collect(state)
            metrics.pop("policy/rollout_kl", None)
            found.append((rows.replace(info=dict(rows.info)), metrics))
        return jax.tree.map(np.nan_to_num, jax.device_get(found)), display.plan(task).get("acting")


@pytest.mark.parametrize(
    "fields",
    [
        {"env": frames, "num_envs": 5, "stagger_steps": 2, "network": networks.GRU(4)},
        {"env": functools.partial(HostCounter, truncates=True), "num_envs": 5, "workers": 1},
        {"env": Relay},
    ],
    ids=["list", "workers", "team"],
)
def test_two_groups_give_the_trajectory_of_one(fields, request):
    config = tiny(rollout_steps=4, minibatches=1, **fields)
    expected, choice = rollouts(config)
    assert choice is None
    request.getfixturevalue("large")
    found, choice = rollouts(config)
    assert "two groups" in choice
    assert_trees_close(found, expected, 1e-5)


def test_a_frame_crosses_once_as_bytes(large, monkeypatch):
    sent = []

    def counting(original):
        def call(*arguments):
            host = [x for x in jax.tree.leaves(arguments) if isinstance(x, np.ndarray)]
            sent.extend(x for x in host if x.shape[-3:] == FRAME.shape)
            return original(*arguments)

        return call

    with tiny(env=frames, rollout_steps=12).build() as task:
        state, _, _ = task.collect(task.init(jax.random.key(0)))
        actor, store = task.collector._actor, task.collector._frames
        monkeypatch.setattr(actor, "_act", counting(actor._act))
        monkeypatch.setattr(store, "_patch", counting(store._patch))
        monkeypatch.setattr(jax, "device_put", counting(jax.device_put))
        task.collect(state)
    assert {x.dtype for x in sent} == {np.dtype(np.uint8)}
    # 4 envs take 12 steps, in episodes of 3.
    assert sum(x.size for x in sent) == (4 * 12 + 4 * 4) * 36


def test_a_users_vector_env_stays_one_group(large):
    config = tiny(env=lambda: gymnasium.make_vec("CartPole-v1", 4, "sync"), rollout_steps=32)
    found, choice = rollouts(config)
    assert choice == "on the GPU, for all envs at once"
    with backend.assume("cpu"):
        assert_trees_close(found, rollouts(config)[0], 1e-5)
