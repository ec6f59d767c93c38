"""Loads the agent of a stored run, whatever its kind of task."""

import importlib
import os
from typing import TYPE_CHECKING, Any, overload

from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task import Agent
from jaxppo._store.folder import RunFolder
from jaxppo.networks import ActorCritic, Network
from jaxppo.types import Tree

if TYPE_CHECKING:
    from jaxppo.lm import LanguageAgent, RewardAgent

_Path = str | os.PathLike[str]
# For each stored kind, the package with its `load_agent`, and the arguments that this takes.
_LOADERS = {
    "control": ("jaxppo._env_task", ("network", "critic_network", "policy")),
    **dict.fromkeys(["rlhf", "sft", "reward", "dpo"], ("jaxppo.lm", ("model",))),
}


@overload
def load(
    run_dir: _Path,
    checkpoint: str | int = ...,
    *,
    network: Network,
    critic_network: Network | None = ...,
) -> Agent: ...
@overload
def load(run_dir: _Path, checkpoint: str | int = ..., *, critic_network: Network) -> Agent: ...
@overload
def load(run_dir: _Path, checkpoint: str | int = ..., *, policy: ActorCritic) -> Agent: ...
@overload
def load(
    run_dir: _Path, checkpoint: str | int = ..., *, model: _Path
) -> "LanguageAgent | RewardAgent": ...
@overload
def load(
    run_dir: _Path,
    checkpoint: str | int = ...,
    *,
    network: Network | None = ...,
    critic_network: Network | None = ...,
    policy: ActorCritic | None = ...,
    model: _Path | None = ...,
) -> "Agent | LanguageAgent | RewardAgent": ...
@entry_point()
def load(
    run_dir: _Path,
    checkpoint: str | int = "latest",
    *,
    network: Network | None = None,
    critic_network: Network | None = None,
    policy: ActorCritic | None = None,
    model: _Path | None = None,
) -> "Agent | LanguageAgent | RewardAgent":
    """Returns the agent of a run. It reads JSON and arrays, and runs no stored code.

    Args:
        run_dir: the run's folder.
        checkpoint: "latest", "best", "imitation", or an iteration that `keep_every` has kept.
        network: only for a run with your own module, whose code is not stored: that module,
            as the config had it. A recurrent cell around it is rebuilt for you.
        critic_network: the same for the critic's own.
        policy: only for a task whose policy was replaced: that policy.
        model: only for a language model whose starting model has moved: its folder or hub name.
    """
    folder = RunFolder(run_dir)
    record = folder.read()
    checkpoints = folder.checkpoints(checkpoint)
    kind = record["agent"]["kind"]
    if not isinstance(kind, str) or kind not in _LOADERS:
        raise ValueError(f"{folder.path} is a run of the unknown kind {kind!r}. Upgrade jaxppo.")
    module, accepted = _LOADERS[kind]
    arguments: dict[str, Any] = {"network": network, "policy": policy, "model": model}
    arguments["critic_network"] = critic_network
    for name in arguments.keys() - accepted:
        if arguments.pop(name) is not None:
            raise ValueError(
                f"{name} would have no effect: {folder.path} is a run of kind {kind!r}."
            )

    def read(like: Tree, without: tuple[str, ...] = ()) -> Tree:
        of_methods = (f"params.{name}" for name in record["agent"].get("methods", ()))
        return checkpoints.read_weights(like, (*without, *of_methods))[1]

    try:
        return importlib.import_module(module).load_agent(record, read, **arguments)
    except KeyError as error:
        raise ValueError(f"{folder.record} is damaged: it lacks {error}.") from None
