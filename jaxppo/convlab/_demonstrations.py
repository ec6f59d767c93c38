"""What a policy for ConvLab-2 can imitate: MultiWOZ's human dialogues, or the rule policy."""

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo.convlab import _library

_PARTS = ("train", "val", "test")


def rule_expert(observation: np.ndarray, env: Any) -> np.ndarray:
    """Returns the action of ConvLab's rule policy, for `Imitation(expert=...)`."""
    return env.unwrapped.rule_action()


def human_dialogues(parts: Sequence[str] | None = None) -> dict[str, np.ndarray]:
    """Returns the system's turns in MultiWOZ, as `Imitation`'s fields.

    `parts` are any of "train", "val" and "test". None: those that ConvLab's data folder holds.
    """
    folder = _library.data_folder()
    present = [part for part in _PARTS if (folder / f"{part}.json.zip").is_file()]
    parts = [parts] if isinstance(parts, str) else present if parts is None else parts
    if not parts or not set(parts) <= set(present):
        raise ValueError(f"parts is {parts}, but of MultiWOZ's parts {folder} holds {present}.")
    vector, blank = _library.new("vector"), _library.module("util.multiwoz.state").default_state()
    observations, actions, ends = [], [], []
    for log in (log for part in parts for log in _logs(folder, part)):
        acts = [[], *(_acts(turn["dialog_act"]) for turn in log)]
        for index in range(1, len(log), 2):  # The user speaks first.
            before, user_acts, now = acts[index - 1 : index + 2]
            state = blank | {"system_action": before, "user_action": user_acts}
            state |= {"belief_state": log[index]["metadata"], "terminated": index + 2 >= len(log)}
            observations.append(vector.state_vectorize(state).astype(np.int8))
            actions.append(vector.action_vectorize(now).astype(np.int8))
            ends.append(state["terminated"])
    arrays = {"observations": observations, "actions": actions, "episode_ends": ends}
    return {name: np.array(x) for name, x in arrays.items()}


def _logs(folder: Path, part: str) -> list[list[dict[str, Any]]]:
    with zipfile.ZipFile(folder / f"{part}.json.zip") as archive:
        return [dialogue["log"] for dialogue in json.loads(archive.read(f"{part}.json")).values()]


def _acts(by_kind: Mapping[str, Any]) -> list[list[str]]:
    """Turns `{"Hotel-Inform": [[slot, value]]}` into `[["Inform", "Hotel", slot, value]]`."""
    return [[*kind.split("-")[::-1], *pair] for kind, pairs in by_kind.items() for pair in pairs]
