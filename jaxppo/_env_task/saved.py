"""An agent without its run: saved in a folder of its own, or given as `init_from`.

Its record is a run's, with the type "Agent" and no more of a config than rebuilds the policy.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from gymnasium.spaces import Box

from jaxppo._config.description import describe
from jaxppo._env_task import stored
from jaxppo._env_task.agent import Agent
from jaxppo._env_task.evaluation import check_same_space
from jaxppo._python_envs import STATE_KEY, MultiAgentSpec, spaces
from jaxppo._store.checkpoint import Checkpoint
from jaxppo._store.digests import salted
from jaxppo._store.folder import RunFolder
from jaxppo._utils import files
from jaxppo._utils.messages import printable
from jaxppo.networks import KEY_LISTS, ActorCritic, GroupPolicy, encode
from jaxppo.task import Task, Weights

TYPE = "Agent"
MEANING = tuple(
    name for name in stored.ALL_POLICY_FIELDS if name not in ("initial_log_std", "dtype")
)
"""The fields with which the same weights are another policy, if they fit at all."""


def save(agent: Agent, path: str | os.PathLike[str]) -> Path:
    if path == "":
        raise ValueError("folder is empty; give a folder's name.")
    folder, (record, weights) = RunFolder(files.local_path(path, "folder")), contents(agent)
    _check_vacant(folder)
    files.check_writable(folder.path)
    with folder.locked(), files.scratch_in(folder.path) as scratch:
        _check_vacant(folder)
        draft, parts = Checkpoint(scratch / "draft"), {"weights": jax.device_get(weights)}
        draft.write(parts, {}, compact=True)
        draft.seal(parts)
        folder.write(**record)
        # The agent exists from this rename on. A save that is killed before it can be repeated.
        files.make_folder(folder.latest.folder)
        files.move_into_place(draft.path, folder.latest.at(0).path)
    return folder.path


def contents(agent: Agent) -> tuple[dict[str, Any], Weights]:
    """Returns the entries of its `run.json`, and its weights."""
    policy, own, salt = agent.policy, agent._stored_entries(), secrets.token_hex(16)
    config = {"type": TYPE, **agent._env_settings, **_described(_fields(policy, own))}
    config["normalize_rewards"] = bool(agent._weights.return_moments.samples > 0)
    own["inexact_env_kwargs"] = config.pop("inexact_env_kwargs", None)
    if type(policy) not in (ActorCritic, GroupPolicy):
        own["replaced"] = {"policy": type(policy).__name__}
    entries = stored.record(policy, False, None, {}) | {name: x for name, x in own.items() if x}
    record = {"config": config, "agent": entries, "declared": {}, "salt": salt}
    return json.loads(json.dumps(salted(record, salt))), agent._weights


def inherited_fields(init_from: Any) -> dict[str, Any]:
    """Returns the fields of a config that an agent or a saved agent brings. A run brings none."""
    if isinstance(init_from, Agent):
        fields = _fields(init_from.policy, init_from._stored_entries())
        return {name: fields[name] for name in MEANING}
    # `train` reports a folder that cannot be read.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        # Opening the folder of a sweep's member that has none would unpack it.
        if init_from and not RunFolder.is_vacant(files.local_path(init_from, "init_from")):
            record = RunFolder(init_from).read()
            if record["config"]["type"] == TYPE:
                return _stored_fields(record)
    return {}


def check_fits(record: Mapping[str, Any], task: Task) -> None:
    """Refuses a task in which the weights of this record would be another policy."""
    theirs, ours = record["agent"], task.hooks.storage.record()
    policy: Any = task.policy
    if "roster" not in theirs:
        for name in ("observation_space", "action_space"):
            check_same_space(name, spaces.from_json(theirs[name]), getattr(policy, name))
        _check_same_pixels(spaces.from_json(theirs["observation_space"]), policy.observation_space)
    else:
        if "roster" not in ours:
            raise ValueError("init_from is a team, but the env has one agent. Pass team[name].")
        was, now = (MultiAgentSpec.from_json(x["roster"]) for x in (theirs, ours))
        if _sharing(was) != _sharing(now):
            raise ValueError(
                f"init_from's agents are {was.describe()}, and this run's are {now.describe()}. "
                f"Set central_critic={was.state_space is not None}, and agent_groups as the "
                "team's run had it."
            )
    if (own := theirs.get("replaced", {}).get("policy")) and "policy" not in task.hooks.replaced:
        raise ValueError(
            f"init_from has your own policy, a {printable(own)}. Train it as "
            "jaxppo.train(task.replace(policy=...)), with the task that this config builds."
        )
    here = json.loads(json.dumps(salted(_described(_fields(policy, ours)), record["salt"])))
    if changed := [name for name in MEANING if here[name] != record["config"][name]]:
        known = _stored_fields(record)
        shown = {x: repr(known[x]) if x in known else record["config"][x] for x in changed}
        raise ValueError(
            printable(
                f"init_from's agent has another {', '.join(changed)} than this config. Pass "
                f"{', '.join(f'{name}={x}' for name, x in shown.items())}."
            )
        )
    if policy.settings["scale_actions"]:
        _check_same_bounds(theirs, policy)


def _check_same_bounds(theirs: Mapping[str, Any], policy: ActorCritic) -> None:
    """Scaled actions are in units of their bounds."""
    was, now = spaces.from_json(theirs["action_space"]), policy.action_space
    boxes = [[x for x in _sorted_leaves(space) if isinstance(x, Box)] for space in (was, now)]
    bounds = [[(x.low.tolist(), x.high.tolist()) for x in own] for own in boxes]
    if bounds[0] != bounds[1] or theirs.get("huge_bounds", False) != policy.huge_bounds:
        raise ValueError(
            f"The agent's action_space is {was}, but the env's is {now}, so the same weights would "
            "give other actions. Give the env the agent's bounds."
        )


def _check_same_pixels(agents: Any, envs: Any) -> None:
    """An image's bounds scale its pixels, and with its type they decide whether it is an image."""
    for was, now in zip(*map(_sorted_leaves, (agents, envs)), strict=True):
        ones = np.ones((1, *was.shape), np.float32)
        if was != now and not np.array_equal(encode(was, None, ones), encode(now, None, ones)):
            raise ValueError(
                f"The agent's observation_space has {was}, but the env's has {now}, whose pixels "
                "are scaled in another way. Give the env the agent's space."
            )


def _sorted_leaves(space: Any) -> list[Any]:
    return jax.tree.leaves(spaces.map_leaves(lambda leaf: leaf, space))


def _sharing(agent_spec: MultiAgentSpec) -> Any:
    return list(map(len, agent_spec.own_heads)), agent_spec.state_space is None


def _fields(policy: ActorCritic, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values that a config had for this policy. `entries` are those of its record."""
    fields = {x: policy.settings[x] for x in stored.ALL_POLICY_FIELDS}
    members = policy.members if isinstance(policy, GroupPolicy) else [policy]
    added = {STATE_KEY} if entries.get("roster", {}).get("state") else set()  # By central_critic.
    for name in KEY_LISTS:
        fields[name] = tuple(sorted({key for x in members for key in x.settings[name]} - added))
    return fields


def _described(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As `describe`, which would keep only a digest of a long list."""
    return {name: list(x) if type(x) is tuple else describe(x) for name, x in fields.items()}


def _stored_fields(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields in `MEANING`, except a user's own networks, whose code is not stored."""
    config = record["config"]
    fields = {name: config[name] for name in MEANING if name not in stored.NETWORK_FIELDS}
    for name in stored.NETWORK_FIELDS:
        with contextlib.suppress(ValueError):
            fields[name] = stored.network_of(name, config[name], None, record["salt"])
    return fields | {name: tuple(fields[name]) for name in KEY_LISTS}


def _check_vacant(folder: RunFolder) -> None:
    """Passes what a killed save has left: an agent's record without weights."""
    if RunFolder.is_vacant(folder.path) and not folder.holds_a_sweep():
        return
    with contextlib.suppress(OSError, ValueError):
        if folder.read()["config"]["type"] == TYPE and not any(folder.latest.folder.glob("*")):
            return
    raise FileExistsError(
        f"{folder.path} already holds a run, a sweep or a saved agent, or files with their names, "
        "and save replaces nothing. Choose another folder."
    )
