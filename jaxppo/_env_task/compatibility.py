"""Checks that a config and a policy fit an env, once that is open."""

from typing import Any

from jaxppo._config.fields import refuse_unused
from jaxppo._devices import processes
from jaxppo._env_task.settings import EnvSettings
from jaxppo._python_envs import MultiAgentSpec, ObservationValidator, PythonEnvs
from jaxppo.envs import Env, RslRlEnvs, agent_spec_of
from jaxppo.networks import ActorCritic, GroupPolicy, HugeBounds

_MOST_AGENTS, _MOST_AGENT_STEPS = 5_000_000, 1_000_000_000  # As for envs of one agent.


def check_env(config: EnvSettings, env: Env | PythonEnvs, count: int) -> None:
    """Refuses the settings that only the open env shows to be wrong."""
    if not (agent_spec := agent_spec_of(env)):
        groups = ["agent_groups"] * (config.agent_groups != "spaces")  # Which one agent meets.
        refuse_unused(config, "the env has one agent", *groups, "central_critic")
    else:
        _check_team(config, agent_spec)
    if isinstance(env, RslRlEnvs):
        refuse_unused(config, "a VecEnv is stepped in turns with the update", "async_rollouts")
        if not env.has_clock:
            cause = "the VecEnv lacks episode_length_buf or max_episode_length"
            refuse_unused(config, cause, "stagger_steps")
        if config.shared_trunk and (hidden := env.critic_only_keys(())):
            raise ValueError(
                f"shared_trunk is True, so the actor would see {list(hidden)}, which is for the "
                "critic. Leave it out, or give the actor's groups alone to jaxppo.envs.RslRl."
            )
    if config.async_rollouts and not isinstance(env, PythonEnvs):
        raise ValueError(
            "async_rollouts is True, but would have no effect: a JAX env is compiled into one "
            "program with the update. It is for envs that Python steps, such as "
            "'gymnasium:CartPole-v1'."
        )
    if isinstance(env, PythonEnvs) and env.count != count * env.num_agents:
        raise ValueError(
            f"num_envs is {count}, but the env function has made a vector env of {env.count}. "
            f"Set num_envs to {env.count * processes.count()}."
        )


def _check_team(config: EnvSettings, agent_spec: MultiAgentSpec) -> None:
    if config.imitation and not agent_spec.one_policy:
        raise ValueError(
            "imitation fits one policy, and the agents have several. If they have equal spaces and "
            "are to act alike, set agent_groups='spaces'."
        )
    rows = config._rows * len(agent_spec.agents)
    if rows > _MOST_AGENTS or rows * config.rollout_steps > _MOST_AGENT_STEPS:
        raise ValueError(
            f"num_envs x agents x rollout_steps is {config._rows:,} x {len(agent_spec.agents):,} x "
            f"{config.rollout_steps:,}, but the limits are {_MOST_AGENTS:,} agents in all envs, "
            f"and {_MOST_AGENT_STEPS:,} of their steps in one rollout. Lower num_envs."
        )


def check_same_groups(before: MultiAgentSpec, now: MultiAgentSpec) -> None:
    """Compares what `agent_groups` gives, since an older run stores another default for it."""
    was, has = ({x.name: x.agents for x in agent_spec.groups} for agent_spec in (before, now))
    if (was, before.own_heads) != (has, now.own_heads):
        raise ValueError(
            f"The run's agents were {before.describe()}: {was!s:.300}. Now they are "
            f"{now.describe()}: {has!s:.300}. Restore agent_groups and the env to resume, or "
            "choose another run_dir."
        )


def check_fits(policy: Any, env: Env | PythonEnvs) -> None:
    if not isinstance(policy, ActorCritic):
        raise TypeError(
            f"policy is a {type(policy).__name__}, but an env needs a networks.ActorCritic. Derive "
            "from that, and override read_out."
        )
    agent_spec = agent_spec_of(env)
    if agent_spec and agent_spec.head_of and not isinstance(policy, GroupPolicy):
        raise ValueError(
            "policy would serve all agents, but each has output layers of its own. If they are to "
            "act alike, set agent_groups='spaces'."
        )
    for name in ("observation_space", "action_space"):
        if (ours := getattr(policy, name)) != (theirs := getattr(env, name)):
            raise ValueError(f"The policy's {name} is {ours}, but the env's is {theirs}.")


def check_hidden(policy: ActorCritic, hidden: tuple[str, ...]) -> None:
    if shown := sorted(set(hidden) - set(policy.settings["critic_only_keys"])):
        raise ValueError(
            f"The policy's actor would see {shown}, which the env has for the critic. Give the "
            f"policy critic_only_keys={hidden}, or list them for the actor in jaxppo.envs.RslRl."
        )


def check_huge_bounds(policy: ActorCritic, validator: ObservationValidator) -> None:
    if not policy.settings["scale_actions"]:
        return
    meant, doubtful = HugeBounds.of(policy.action_space, policy.settings["squash_actions"])
    if doubtful.any() or (meant.any() and not policy.huge_bounds):
        validator.warn(
            "huge bounds",
            f"the action space {policy.action_space} has huge bounds, which are taken to mean "
            "none: actions start near 0, and move in units of 1. If that is right, write np.inf. "
            "If they should span the bounds, give the env actions from -1 to 1 and scale them in "
            "it, or set squash_actions=True in a new run.",
        )
    if policy.huge_bounds and not policy.settings["squash_actions"]:
        validator.warn(
            "huge bounds are meant",
            f"the action space {policy.action_space} has huge bounds, which are taken as meant: "
            "actions start midway between them. If a bound stands for none, write np.inf.",
        )
