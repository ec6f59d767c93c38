"""Describes an env's agent as JSON for `run.json`, and rebuilds the agent from that."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxppo._config.description import describe
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.team import Team, stored_member
from jaxppo._python_envs import MultiAgentSpec, spaces
from jaxppo._store.digests import salted
from jaxppo._store.migrations import env_kwargs_of
from jaxppo._utils.messages import printable
from jaxppo.masked import Moments
from jaxppo.networks import (
    BUILT_IN,
    ActorCritic,
    Head,
    Memory,
    Network,
    Recurrent,
    from_table,
    policy_for,
    unused_options,
)
from jaxppo.task import Weights
from jaxppo.types import Tree

NETWORK_FIELDS = ("network", "critic_network")
# The other fields of a config that are arguments of `ActorCritic` as they stand.
POLICY_FIELDS = (
    "shared_trunk",
    "normalize_observations",
    "observation_clip",
    "unnormalized_keys",
    "initial_log_std",
    "state_dependent_std",
    "squash_actions",
    "scale_actions",
    "critic_only_keys",
    "dtype",
)
ALL_POLICY_FIELDS = (*NETWORK_FIELDS, *POLICY_FIELDS)


def record(
    policy: ActorCritic,
    masked: bool,
    agent_spec: MultiAgentSpec | None,
    env_kwargs: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns the `agent` entry of `run.json`. Entries that are false or empty are left out."""
    heads = describe(policy.settings["heads"])  # Those of methods too, which no config lists.
    entries = {"huge_bounds": policy.huge_bounds, "masked": masked, "heads": heads}
    entries["roster"] = agent_spec and agent_spec.to_json()
    entries["inexact_env_kwargs"] = _inexact(env_kwargs)
    return {
        "kind": "control",
        "observation_space": spaces.to_json(policy.observation_space),
        "action_space": spaces.to_json(policy.action_space),
    } | {name: entry for name, entry in entries.items() if entry}


def env_settings(env: Any, kwargs: Mapping[str, Any], lost: Iterable[str] = ()) -> dict[str, Any]:
    """Returns what a saved agent keeps of its env. Of texts, it has the arguments' names alone."""
    inexact = sorted({*_inexact(kwargs), *lost})
    exact = {name: x for name, x in kwargs.items() if name not in inexact}
    return {"env": env, "env_kwargs": exact, "inexact_env_kwargs": inexact}


def _inexact(env_kwargs: Mapping[str, Any]) -> list[str]:
    return [name for name, x in env_kwargs.items() if repr(describe(x, private=True)) != repr(x)]


def load_agent(
    run: Mapping[str, Any],
    read: Callable[..., Tree],
    network: Network | None = None,
    policy: ActorCritic | None = None,
    critic_network: Network | None = None,
) -> Agent:
    """Rebuilds the agent of a `run.json`. `read` gives the weights, given their shapes."""
    config, stored = run["config"], run["agent"]
    own = stored.get("replaced", {}).get("policy")
    if own and policy is None:
        raise ValueError(
            f"The run used your own policy, a {printable(own)}, and code is not stored. Pass it: "
            "jaxppo.load(run_dir, policy=...)."
        )
    networks = {"network": network, "critic_network": critic_network}
    if policy is not None and not (
        isinstance(policy, ActorCritic) and network is critic_network is None
    ):
        raise ValueError("policy must be a networks.ActorCritic, and brings its own network.")
    agent_spec = MultiAgentSpec.from_json(stored["roster"]) if "roster" in stored else None
    used = policy or _stored_policy(run, networks, agent_spec)

    def blank_weights() -> Weights:
        variables = used.init(jax.random.key(0))
        return Weights(variables.params, variables.stats, Moments.empty())

    weights = read(jax.eval_shape(blank_weights))
    if config.get("normalize_rewards") is False:  # It may have kept init_from's scale.
        weights = weights._replace(return_moments=Moments.empty())
    if "member" in stored:
        return stored_member(used, weights, stored["member"])
    if agent_spec:
        agent: Agent = Team(used, weights, agent_spec)
    else:
        agent = Agent(used, weights, config.get("env"), stored.get("masked", False))
    lost = stored.get("inexact_env_kwargs", ())
    agent._env_settings = env_settings(config.get("env"), env_kwargs_of(run), lost)
    return agent


def _stored_policy(
    run: Mapping[str, Any], networks: Mapping[str, Any], agent_spec: MultiAgentSpec | None
) -> ActorCritic:
    config, stored = run["config"], run["agent"]
    fields = {name: config[name] for name in POLICY_FIELDS}
    fields["critic_only_keys"] = stored.get("critic_only_keys", fields["critic_only_keys"])
    fields |= {name: network_of(name, config[name], x, run["salt"]) for name, x in networks.items()}
    fields["heads"] = {k: Head(x["shape"], x["on"]) for k, x in stored.get("heads", {}).items()}
    fields["huge_bounds"] = stored.get("huge_bounds", False)
    if agent_spec:
        return policy_for(agent_spec, **fields)
    action_space = spaces.from_json(stored["action_space"])
    for name in unused_options(action_space):  # A preset may have set them.
        del fields[name]
    return ActorCritic(spaces.from_json(stored["observation_space"]), action_space, **fields)


def network_of(name: str, stored: dict[str, Any] | None, given: Any, salt: str) -> Network | None:
    """Rebuilds a stored network. `given` is the user's own module, whose code is not stored."""
    if stored is None:
        if given is not None:
            raise ValueError(f"{name} would have no effect: the run had none.")
        return None
    kind = stored.get("type")
    if kind in BUILT_IN and "encoder" in stored and not isinstance(given, Recurrent):
        return from_table(stored | {"encoder": network_of(name, stored["encoder"], given, salt)})
    if given is None:
        if kind in BUILT_IN:
            return from_table(stored)
        raise ValueError(
            f"The run used your own network, {printable(stored.get('callable') or kind)}, and "
            f"code is not stored. Pass it: jaxppo.load(run_dir, {name}=...)."
        )
    # Code may have been renamed, but other settings could fit the weights and still act wrongly.
    described = salted(describe(given), salt)
    is_comparable = kind in (*BUILT_IN, Memory.__name__, described.get("type"))
    if kind and is_comparable and described != stored:
        raise ValueError(f"{name} is {described}, but the run used {stored}.")
    return given
