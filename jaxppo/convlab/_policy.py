"""A trained agent in ConvLab-2's own pipelines."""

from typing import Any

import numpy as np

from jaxppo.convlab import _library


def as_policy(agent: Any, deterministic: bool = True) -> Any:
    """Returns a `convlab2.policy.Policy` that acts as an agent of `MultiWOZ` does."""
    vector = _library.new("vector")
    spaces = [getattr(agent, x, None) for x in ("observation_space", "action_space")]
    if [getattr(x, "shape", None) for x in spaces] != [(vector.state_dim,), (vector.da_dim,)]:
        raise ValueError(
            f"agent is {agent!r:.80}, with the spaces {spaces}, but must have trained in "
            "convlab.MultiWOZ. Use result.agent, or jaxppo.load(run_dir)."
        )

    class AgentPolicy(_library.module("policy").Policy):  # type: ignore[misc]
        _memory = None

        def init_session(self, **_: Any) -> None:
            self._memory = vector.cur_domain = None

        def predict(self, state: dict[str, Any]) -> list[list[str]]:
            observation = vector.state_vectorize(state).astype(np.int8)
            # ConvLab seeds each dialogue through the global generators.
            seed = None if deterministic else np.random.randint(2**31)
            action, self._memory = agent.step(observation, self._memory, deterministic, seed=seed)
            return vector.action_devectorize(action.tolist())

    return AgentPolicy()
