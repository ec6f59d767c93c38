"""`load`: rebuilds an agent from a run's folder."""

import os
from typing import Any

import jax

from jaxppo._host import spaces
from jaxppo._task import Weights
from jaxppo.agent import Agent
from jaxppo.masked import Moments
from jaxppo.networks._policy import ActorCritic
from jaxppo.networks._settings import stored_settings, unused_options
from jaxppo.networks._specs import BUILT_IN, Network, Recurrent, from_table
from jaxppo.run._checkpoints import Checkpoints
from jaxppo.run._describe import describe
from jaxppo.run._folder import RunFolder
from jaxppo.types import Tree


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: str = "latest",
    *,
    network: Network | None = None,
    model: str | os.PathLike[str] | None = None,
) -> Any:
    """Returns the agent of a run. It reads JSON and arrays, and runs no stored code.

    Args:
        run_dir: the run's folder.
        checkpoint: "latest", "best" or "imitation".
        network: only for a run with your own module, whose code is not stored: that module,
            as the config had it. A GRU or LSTM around it is rebuilt for you.
        model: only for an RLHF run whose starting model has moved: its folder or hub name.
    """
    folder = RunFolder(run_dir)
    record = folder.read()
    checkpoints = folder.checkpoints(checkpoint)
    kind = record["agent"]["kind"]
    name, misplaced = ("network", network) if kind == "rlhf" else ("model", model)
    if misplaced is not None:
        raise ValueError(f"{name} would have no effect: {folder.path} is a run of kind {kind!r}.")
    try:
        if kind == "rlhf":
            return _language_agent(record, checkpoints, model)
        policy = _stored_policy(record, network)
    except KeyError as error:
        raise ValueError(f"{folder.record} is damaged: it lacks {error}.") from None

    def blank_weights() -> Weights:
        variables = policy.init(jax.random.key(0))
        return Weights(variables.params, variables.stats, Moments.empty())

    _, weights = checkpoints.read_weights(jax.eval_shape(blank_weights))
    if record["config"].get("normalize_rewards") is False:  # It may have kept init_from's scale.
        weights = weights._replace(return_moments=Moments.empty())
    return Agent(policy, weights, record["config"].get("env"), record["agent"].get("masked", False))


def _language_agent(record: dict[str, Any], checkpoints: Checkpoints, model: Any) -> Any:
    from jaxppo.lm._stored import load_agent

    def restore_actor(shapes: Tree) -> Tree:
        like = {"params": {"actor": shapes}}
        return checkpoints.read_weights(like, "params.actor.")[1]["params"]["actor"]

    return load_agent(record, restore_actor, model)


def _stored_policy(record: dict[str, Any], network: Network | None) -> ActorCritic:
    fields = stored_settings(record["config"])
    fields["network"] = _network(fields["network"], network)
    action_space = spaces.from_json(record["agent"]["action_space"])
    for name in unused_options(action_space):  # A preset may have set them.
        del fields[name]
    return ActorCritic(
        spaces.from_json(record["agent"]["observation_space"]),
        action_space,
        **fields,
        huge_bounds=record["agent"].get("huge_bounds", False),
    )


def _network(stored: dict[str, Any], given: Any) -> Network:
    kind = stored.get("type")
    if kind in BUILT_IN and "encoder" in stored and not isinstance(given, Recurrent):
        return from_table(stored | {"encoder": _network(stored["encoder"], given)})
    if given is None:
        if kind in BUILT_IN:
            return from_table(stored)
        raise ValueError(
            f"The run used your own network, {stored.get('callable') or kind}, and code is not "
            "stored. Pass it: jaxppo.load(run_dir, network=...)."
        )
    # Code may have been renamed, but other settings could fit the weights and still act wrongly.
    described = describe(given)
    if kind and (kind in BUILT_IN or kind == described.get("type")) and described != stored:
        raise ValueError(f"network is {described}, but the run used {stored}.")
    return given
