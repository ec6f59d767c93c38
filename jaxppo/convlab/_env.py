"""ConvLab-2's user simulator as an env of dialogue acts, and an agent of it as a ConvLab policy."""

import copy
import math
from typing import Any

import gymnasium
import numpy as np

from jaxppo._python_envs import OwnGenerators, seed_globals
from jaxppo.convlab import _library

_MOST_TURNS = 40  # As in ConvLab's analyzer. Its user gives up after 20.


class MultiWOZ(gymnasium.Env):
    """Observations and actions are the bits of ConvLab's `MultiWozVector`.

    ConvLab's own reward pays again at every turn after a success, and so pays for stalling. Here
    each turn costs 1, and the evaluator's verdict comes once.

    Args:
        success_reward: for a dialogue that the evaluator calls a success.
        failure_reward: for any other.
        answer_reward: for each of the goal's requests, when it is first answered.
        needless_cost: for each inform that lowers the evaluator's precision.
        act_cost: for each act that the system says.
    """

    def __init__(
        self,
        success_reward: float = 40.0,
        failure_reward: float = -20.0,
        answer_reward: float = 5.0,
        needless_cost: float = 3.0,
        act_cost: float = 0.0,
    ) -> None:
        self.success_reward, self.failure_reward = success_reward, failure_reward
        self.answer_reward = answer_reward
        self.needless_cost, self.act_cost = needless_cost, act_cost
        for name, x in vars(self).items():
            if not (isinstance(x, int | float) and math.isfinite(x)):
                raise ValueError(f"{name} is {x!r}, but must be a finite number.")
        self._vector, self._tracker, self._user, self._rule, self.evaluator = map(
            _library.new, ("vector", "tracker", "user", "rule", "evaluator")
        )
        self.observation_space = gymnasium.spaces.MultiBinary(self._vector.state_dim)
        self.action_space = gymnasium.spaces.MultiBinary(self._vector.da_dim)
        # ConvLab draws from the global generators. With its own, an env repeats beside any others.
        self._generators = OwnGenerators()

    @property
    def state(self) -> dict[str, Any]:
        """The tracker's dialogue state, as a ConvLab policy gets it."""
        return self._tracker.state

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._turns, self._acts, self._for_informs = 0, 0, 0.0
        self._vector.cur_domain, self._rule_now = None, copy.copy(self._rule)
        with self._generators:
            seed_globals([int(self.np_random.integers(2**63))])
            for part in (self._tracker, self._user, self._rule_now):
                part.init_session()
            self.evaluator.add_goal(self._user.get_goal())
            return self._exchange([]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        with self._generators:
            acts = self._vector.action_devectorize(np.asarray(action).tolist())
            observation = self._exchange(acts)
            self._turns, self._acts = self._turns + 1, self._acts + len(acts)
            answered, needless, _ = self.evaluator.inform_F1(aggregate=False)
            before = self._for_informs
            self._for_informs = self.answer_reward * answered - self.needless_cost * needless
            reward = self._for_informs - before - self.act_cost * len(acts) - 1
            if not (self.state["terminated"] or self._turns + 1 == _MOST_TURNS):
                return observation, reward, False, False, {}
            info = self._verdict()
        reward += self.success_reward if info["success_rate"] else self.failure_reward
        return observation, reward, True, False, info

    def rule_action(self) -> np.ndarray:
        """Returns the action of ConvLab's rule policy. That keeps a state: ask once every turn."""
        with self._generators:
            acts = self._rule_now.predict(copy.deepcopy(self.state))
        return self._vector.action_vectorize(acts).astype(np.int8)

    def _exchange(self, system_acts: list[Any]) -> np.ndarray:
        """Does what `BiSession` does between two of the system's turns."""
        user_acts = self._user.predict([list(act) for act in system_acts])
        self.evaluator.add_sys_da(system_acts)
        self.evaluator.add_usr_da(user_acts)
        self.state.update(
            system_action=system_acts, user_action=user_acts, terminated=self._user.is_terminated()
        )
        self._tracker.update(user_acts)
        return self._vector.state_vectorize(self.state).astype(np.int8)

    def _verdict(self) -> dict[str, float]:
        precision, recall, _ = self.evaluator.inform_F1()
        metrics = {
            "success_rate": self.evaluator.task_success(),
            "completion": self._user.goal.task_complete(),
            "book_rate": self.evaluator.book_rate(),
            "inform_precision": precision,
            "inform_recall": recall,
            "acts_per_turn": self._acts / self._turns,
        }
        return {name: float(x) for name, x in metrics.items() if x is not None}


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
