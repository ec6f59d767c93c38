"""Playground's domain randomisation, Warp and video, on real physics."""

import copy
import functools
import shutil
from pathlib import Path
from unittest import mock

import brax.envs
import imageio_ffmpeg
import jax
import jax.numpy as jnp
import kills
import mujoco
import numpy as np
import pytest
from mujoco_playground import registry, wrapper
from mujoco_playground._src.locomotion.go1.randomize import domain_randomize
from probes import tiny

import jaxppo
from benchmarks import docking, randomization
from jaxppo import rollout
from jaxppo.cli import main
from jaxppo.envs import Brax, _brax


@pytest.fixture(autouse=True)
def no_stand_in_stays_under_a_name(monkeypatch):
    monkeypatch.setattr(_brax, "_named", {})


def push(env, time):
    """Returns the envs at the start, and their steps at full throttle."""

    def play(key):
        envs = rollout.reset(env, key, 3)
        return envs, rollout.scan(env, lambda *_: (jnp.ones((3, 1)), None), envs, key, time)[1]

    return jax.jit(play)(jax.random.key(0))


@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_each_cart_accelerates_by_its_own_mass(impl):
    env = Brax(docking.Docking(impl), episode_length=2, randomization_fn=docking.randomize)
    envs, steps = push(env, 4)
    gains = (steps.next_observation - steps.observation)[..., 1]
    masses = 10 * 0.05 / gains  # 10 N for 0.05 s.
    first = envs.state.world["body_mass"][:, docking.CART]
    np.testing.assert_allclose(masses[:, :2], np.stack([first, first], 1), rtol=1e-5)
    np.testing.assert_allclose(masses[:, 2], masses[:, 3], rtol=1e-5)
    assert len(np.unique(masses[:, ::2].round(3))) == 6
    assert (steps.observation[:, 2, 1] == 0).all()


def test_physics_that_keeps_the_nominal_model_is_refused_although_reset_reads_the_world():
    cartpole = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    cartpole.step = copy.copy(cartpole).step
    with pytest.raises(ValueError, match="body_mass, but the env's step does not read that"):
        push(Brax(cartpole, randomization_fn=docking.randomize), 1)


def test_go1s_function_gives_the_model_that_playgrounds_wrapper_gives():
    """A chain with Go1's joints stands in for the robot, which would be downloaded."""
    links = "<body><joint/><geom size='1'/>" * 12 + "</body>" * 12
    xml = (
        f"<mujoco><worldbody><body><freejoint/><geom size='1'/>{links}</body></worldbody></mujoco>"
    )

    class Shows(docking.Docking):
        def reset(self, rng):
            model = self.mjx_model
            parts = model.body_mass, model.qpos0, model.dof_armature, model.geom_friction[0]
            return docking.State(None, jnp.concatenate(parts), 0.0, 0.0, {}, {})

        def step(self, state, action):
            return state

    def spy(model, rng):
        jax.debug.callback(keys.append, rng)
        return domain_randomize(model, rng)

    raw, keys = Shows(), []
    raw._mjx_model = mujoco.mjx.put_model(mujoco.MjModel.from_xml_string(xml), impl="jax")
    env = Brax(raw, randomization_fn=spy)
    ours = jax.block_until_ready(jax.jit(env.reset)(jax.random.key(0))[1])
    key = next(x for x in reversed(keys) if x.any())
    theirs = wrapper.wrap_for_brax_training(
        raw, randomization_fn=functools.partial(domain_randomize, rng=key)
    )
    np.testing.assert_allclose(ours, jax.jit(theirs.reset)(key).obs[0], rtol=1e-6)
    assert (ours != raw.reset(key).obs).sum() > 24


def test_an_env_in_a_randomising_wrapper_is_told_how_to_keep_its_worlds():
    bound = functools.partial(docking.randomize, rng=jax.random.split(jax.random.PRNGKey(0)))
    env = docking.Docking()
    env.sys = env.mjx_model
    for wrap in (wrapper.wrap_for_brax_training, brax.envs.training.wrap):
        with pytest.raises(ValueError, match=r"Brax\(env, randomization_fn=f\)"):
            tiny(env=wrap(env, randomization_fn=bound))


def test_a_name_takes_a_function_or_playgrounds_own(monkeypatch):
    def masses(**kwargs):
        config = tiny(env="playground:CartpoleBalance", env_kwargs=kwargs | {"episode_length": 2})
        with config.build() as task:
            state = jax.jit(lambda key: task.collector.env.reset(key)[0].world)(jax.random.key(0))
        return state["body_mass"].tolist()

    with pytest.raises(ValueError, match="Playground has no randomiser for CartpoleBalance"):
        masses(domain_randomization=True)
    with pytest.raises(ValueError, match="randomization_fn must be a function"):
        masses(randomization_fn="benchmarks.docking:randomize")
    # The tasks that have one download their robots.
    monkeypatch.setattr(registry, "get_domain_randomizer", lambda _: docking.randomize)
    monkeypatch.setattr(registry, "load", lambda *_, **__: docking.Docking())
    assert masses(domain_randomization=True) == masses(randomization_fn=docking.randomize) != [0, 1]


def test_randomisation_keeps_the_return_on_masses_that_training_never_met(optimised):
    returns = {name: np.array(x) for name, x in randomization.measure().items()}
    own, masses = returns["without"][:, :1], np.array(randomization.TESTED)
    shares = {name: x / own for name, x in returns.items()}
    between, beyond = (masses > 2) & (masses < 4), masses == 6.5
    assert (own > 80).all()
    assert shares["without"][:, between].mean() < 0.8 < shares["with"][:, between].min()
    assert shares["without"][:, beyond].max() < 0.3 < 0.6 < shares["with"][:, beyond].min()


def test_a_curriculum_resumed_after_a_kill_equals_the_unbroken_one():
    shutil.copy(kills.ROOT / "tests" / "playground_curriculum.py", "windy.py")
    sizes = "--num-envs 4 --rollout-steps 16 --total-steps 2560 --epochs 1 --minibatches 1"
    arguments = ["windy:make", *sizes.split(), "--devices=1"]
    kills.kill([*arguments, "--checkpoint-every", "1"], "killed", 3, 0.01)
    assert 0 < len(Path("killed/metrics.jsonl").read_text().splitlines()) < 40
    for folder in ("killed", "unbroken"):
        main(["train", *arguments, "--run-dir", folder, "--quiet"])
    resumed = kills.outcome("killed")
    assert resumed == kills.outcome("unbroken")
    wind = [row["episode/wind"] for row in resumed[1]]
    assert (np.diff(wind) > 0).all()


def test_a_video_is_drawn_by_the_envs_own_render(monkeypatch):
    """MuJoCo's renderer has a stand-in, since OpenGL may be missing."""
    places, cameras = [], set()

    def update_scene(data, camera, scene_option):
        places.append(data.qpos[0])
        cameras.add(camera)

    renderer = mock.Mock(update_scene=update_scene, render=lambda: np.zeros((24, 32, 3), np.uint8))
    monkeypatch.setattr(mujoco, "Renderer", lambda *_, **__: renderer)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr(registry, "load", lambda *_, **__: docking.Docking())
    config = tiny(env="playground:PointMass", total_steps=64, run_dir="run")
    jaxppo.train(config)
    flags = "--episodes 1 --video --video-episodes 3 --render-kwargs.camera side"
    main(["eval", "run", *flags.split()])
    frames, seconds = imageio_ffmpeg.count_frames_and_secs("run/video.mp4")
    assert (frames, cameras) == (len(places), {"side"})
    assert frames > 250 and seconds == pytest.approx(frames * 0.05, abs=0.2)
    assert -2 <= places[0] <= -1 and places[0] != places[9]
