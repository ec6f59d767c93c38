"""ALE and EnvPool in two groups, as a card's large policy steps them."""

import jax
import numpy as np
import pytest
from probes import assert_trees_close, tiny

from jaxppo._backends import acting, backend
from jaxppo.run import display


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("atari:Pong", {"max_num_frames_per_episode": 60, "img_height": 8, "img_width": 8}),
        ("envpool:Pendulum-v1", {"max_episode_steps": 7}),
    ],
)
def test_two_groups_give_the_trajectory_of_one(env, kwargs, monkeypatch):
    monkeypatch.setattr(acting, "_MOST_HOST_MULTIPLICATIONS", 0)
    config = tiny(env=env, env_kwargs=kwargs, num_envs=3)
    found = {}
    for platform in ("cpu", "gpu"):
        with backend.assume(platform), config.build() as task:
            assert ("two groups" in display.plan(task).get("acting", "")) == (platform == "gpu")
            _, rows, _ = task.collect(task.init(jax.random.key(0)))
            found[platform] = jax.device_get(rows.replace(info=dict(rows.info)))
    assert found["cpu"].truncated.any()
    assert len(np.unique(found["cpu"].observation, axis=0)) == 3
    assert_trees_close(found["gpu"], found["cpu"], 1e-4)
