"""`analyze` and `compare`: score policies on the test goals."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxppo._config.fields import Checked, Limit, setting
from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task import Agent, training_env
from jaxppo.dialogue._acts import all_acts
from jaxppo.dialogue._domains import as_domain
from jaxppo.dialogue._play import play
from jaxppo.dialogue._report import Comparison, Report, make_report
from jaxppo.dialogue._simulator import Simulator, from_stored, is_stored_simulator

OVERRIDABLE_FIELDS = {"database": "_digest"} | {
    n: n for n in ("error_rate", "patience", "max_turns")
}
"""The fields in which an agent can be tested otherwise than it trained, and what to compare."""


@dataclasses.dataclass(frozen=True)
class AnalysisSettings(Checked):
    deterministic: bool = setting(True, "Take an agent's likeliest acts, not a sample.")
    seed: int = setting(
        0,
        "Seeds the user's behaviour and any sampling; the goals stay the same.",
        Limit("0 to 2^32 - 1", lambda x: 0 <= x < 2**32),
    )


@entry_point()
def analyze(
    policy: Any,
    simulator: Simulator | None = None,
    *,
    deterministic: bool = AnalysisSettings.deterministic,
    seed: int = AnalysisSettings.seed,
) -> Report:
    """Plays one dialogue for each of 1,000 goals that training never draws.

    Args:
        policy: an `Agent`, a `RulePolicy`, any object whose `act` takes a batch of observations,
            or a function from one observation to one action.
        simulator: None stands for the one that the agent trained in, and for `Simulator()` if the
            policy is no agent.
        deterministic: take an agent's likeliest acts, not a sample.
        seed: seeds the user's behaviour and any sampling; the goals stay the same.
    """
    return compare({"policy": policy}, simulator, deterministic=deterministic, seed=seed)["policy"]


@entry_point()
def compare(
    policies: Mapping[str, Any],
    simulator: Simulator | None = None,
    *,
    deterministic: bool = AnalysisSettings.deterministic,
    seed: int = AnalysisSettings.seed,
) -> Comparison:
    """Like `analyze`, for several policies by name. All meet the same goals and the same users."""
    settings = AnalysisSettings(deterministic, seed)
    if not (isinstance(policies, Mapping) and policies):
        raise ValueError(f"policies is {policies!r:.80}, but must be a dict from name to policy.")
    if simulator is None:
        simulator = shared_simulator(policies)
    elif not isinstance(simulator, Simulator):
        raise ValueError(f"simulator is {simulator!r:.80}, but must be a dialogue.Simulator.")
    for name, policy in policies.items():
        _check_policy(name, policy, simulator)
    return Comparison(
        {
            str(name): make_report(simulator, play(policy, simulator, **vars(settings)))
            for name, policy in policies.items()
        }
    )


def shared_simulator(policies: Mapping[str, Any], **changes: Any) -> Simulator:
    """Returns the simulator that all the agents trained in, with some fields changed."""
    trained_in = {
        n: _training_simulator(n, p, changes) for n, p in policies.items() if isinstance(p, Agent)
    }
    first, simulator = next(iter(trained_in.items()), ("", Simulator()))
    for name, other in trained_in.items():
        if other.acts != simulator.acts:
            raise ValueError(f"{first} and {name} trained on different domains.")
        for field, attribute in OVERRIDABLE_FIELDS.items():
            if getattr(other, attribute) != getattr(simulator, attribute):
                raise ValueError(
                    f"{first} and {name} did not train with the same {field}. Choose one for "
                    f"both, with --{field.replace('_', '-')} or by passing a simulator."
                )
    return simulator


def _training_simulator(name: str, agent: Agent, changes: dict[str, Any]) -> Simulator:
    env = training_env(agent)
    if isinstance(env, Simulator):
        return env.replace(**changes) if changes else env
    if is_stored_simulator(env):
        return from_stored(env, **changes)
    raise ValueError(
        f"{name} was not trained in a dialogue.Simulator, so there is none to analyze it in. "
        "`jaxppo eval` and jaxppo.evaluate score agents of other envs."
    )


def _check_policy(name: str, policy: Any, simulator: Simulator) -> None:
    if isinstance(policy, Agent):
        env, ours = training_env(policy), (simulator.observation_space, simulator.action_space)
        domains = env["domains"] if is_stored_simulator(env) else getattr(env, "domains", None)
        acts = all_acts(tuple(map(as_domain, domains))) if domains else simulator.acts
        if acts != simulator.acts or (policy.observation_space, policy.action_space) != ours:
            raise ValueError(
                f"{name} was trained with other acts or observations than this simulator has. "
                "Give it the domains that it trained with, in the same order."
            )
    elif isinstance(policy, type) or not (callable(policy) or hasattr(policy, "act")):
        raise ValueError(
            f"{name} is {policy!r:.80}. Use an agent, such as jaxppo.load(run_dir) or "
            "result.agent, dialogue.RulePolicy(), or a function from an observation to an action."
        )
