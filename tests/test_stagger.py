import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from host_envs import HostCounter
from probes import Counter, first_rollout, tiny

import jaxppo

HOST = {"env": HostCounter, "env_kwargs": {"length": 8}}


@pytest.mark.parametrize("fields", [{"env": Counter(8)}, HOST, HOST | {"workers": 1}])
def test_first_episodes_are_truncated_evenly_and_are_not_logged(fields):
    rows, metrics, *_ = first_rollout(tiny(stagger_steps=8, **fields))
    assert np.argwhere(rows.truncated).tolist() == [[0, 1], [1, 3], [2, 5]]
    assert np.argwhere(rows.terminated).tolist() == [[0, 9], [1, 11], [2, 13], [3, 7], [3, 15]]
    assert rows.next_observation[rows.truncated].ravel().tolist() == [2, 4, 6]
    assert [metrics[f"episode/{x}"] for x in ("return", "length", "count")] == [8, 8, 5]


def test_an_episode_that_ends_sooner_is_followed_by_a_whole_one():
    for env in (Counter(3), HostCounter):
        rows, *_ = first_rollout(tiny(env=env, stagger_steps=16))
        assert not rows.truncated.any()


def test_a_vector_env_is_refused():
    with pytest.raises(TypeError, match="stagger_steps"):
        jaxppo.train(tiny(env=SyncVectorEnv([HostCounter] * 4), stagger_steps=3))
