"""What has been set during a run: coefficients, and the envs' attributes. Checkpoints keep it."""

import secrets
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from jaxppo._config.run_settings import RunSettings
from jaxppo._devices import processes, sharding
from jaxppo._store import declarations
from jaxppo._store.digests import Digest
from jaxppo._update import named_coefficients
from jaxppo._utils.messages import holds_numbers
from jaxppo.task import Task, TrainState, optionals

_MOST_NUMBERS = 100_000


class Changes:
    def __init__(self, task: Task, swept: Mapping[str, Any]) -> None:
        self._task = task
        declared = optionals(task.learner).all_coefficients
        self.first = named_coefficients.initial(declared) | dict(swept)
        """The coefficients that the run began with."""
        self.pending: dict[str, Any] = {}
        """Coefficients that callbacks have set, and that the state does not hold yet."""
        self._env_calls: list[list[Any]] = []

    def remember_set(self, name: str, stored: Any) -> None:
        """Of an attribute that is set again with no call between, only the last value counts."""
        calls = self._env_calls
        for index in reversed(range(len(calls))):
            if calls[index][0] == "call":
                break
            if calls[index][1] == name:
                del calls[index]
        calls.append(["set", name, stored])

    def remember_call(self, name: str, stored: Any) -> None:
        self._env_calls.append(["call", name, stored])

    def applied(self, state: TrainState) -> TrainState:
        """Puts the pending coefficients into the state. Of several processes, the first's count."""
        wishes = processes.gather({name: to_json(x) for name, x in self.pending.items()})
        self.pending = {}
        merged = {name: from_json(x) for wish in reversed(wishes) for name, x in wish.items()}
        return self._with(state, merged) if merged else state

    def notes(self, state: TrainState) -> dict[str, Any]:
        """Holds only what differs from the start, so a later release may add coefficients."""
        changed = changed_coefficients(jax.device_get(state.coefficients), self.first)
        entries = {"coefficients": changed, "env_calls": processes.gather(self._env_calls)[0]}
        return {name: entry for name, entry in entries.items() if entry}

    def restore(
        self,
        state: TrainState,
        notes: dict[str, Any],
        config: RunSettings,
        without: Collection[str],
    ) -> TrainState:
        """Takes its own entries out of a checkpoint's notes, and makes the changes again."""
        calls = notes.pop("env_calls", [])
        texts = declarations.texts_in(config.callbacks) if calls else set()
        with processes.sharing_failures():
            for kind, name, stored in calls:
                try:
                    value = from_json(stored, texts)
                except LookupError:
                    if config.accept_changes:
                        continue
                    raise ValueError(
                        f"A callback gave the envs' {name!r} a text, which a resume must repeat "
                        "but a run does not store. Let a callback hold that text, as in "
                        "partial(callback, text), or set accept_changes=True to go on without it."
                    ) from None
                self._replay(kind, name, value)
                if kind == "call":
                    value = value[0], declarations.Keywords(value[1])
                self._env_calls.append([kind, name, to_json(value)])  # Older runs hold the texts.
        stored = {n: from_json(x) for n, x in notes.pop("coefficients", {}).items()}
        state = state.replace(learner=state.learner.replace(coefficients={}))
        return self._with(state, self.first | {n: x for n, x in stored.items() if n not in without})

    def _replay(self, kind: str, name: str, value: Any) -> None:
        envs = self._task.hooks.envs
        assert envs
        try:
            if kind == "set":
                envs.set(name, value)
            else:
                envs.call(name, *value[0], **value[1])
        except Exception as error:
            error.add_note(f"A callback changed the envs through {name!r}, which a resume repeats.")
            raise

    def _with(self, state: TrainState, values: Mapping[str, Any]) -> TrainState:
        arrays = {name: np.asarray(x) for name, x in values.items()}
        held = state.coefficients | jax.device_put(arrays, sharding.replicated(self._task.mesh))
        return state.replace(learner=state.learner.replace(coefficients=held))


def changed_coefficients(now: Mapping[str, Any], first: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: to_json(x)
        for name, x in now.items()
        if name not in first or not np.array_equal(x, first[name], equal_nan=True)
    }


def to_json(value: Any) -> Any:
    """Keeps the type of plain data. Raises TypeError for anything else, such as code."""
    if holds_numbers(value) and value.size <= _MOST_NUMBERS:
        array = np.asarray(value)
        # As text, because JSON has no NaN or infinity.
        items = array.astype(str) if array.dtype.kind == "f" else array
        return {
            "array": items.ravel().tolist(),
            "dtype": array.dtype.name,
            "shape": list(array.shape),
        }
    if type(value) is str:  # It may be a secret.
        return {"salt": (salt := secrets.token_hex(8))} | Digest.of(value).salted(salt)
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is float:
        return {"float": repr(value)}
    if type(value) in (list, tuple):
        return {type(value).__name__: [to_json(item) for item in value]}
    if type(value) is declarations.Keywords:
        return {"dict": [[name, to_json(item)] for name, item in value.items()]}
    if type(value) is dict:
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    raise TypeError(f"A {type(value).__name__}")


def from_json(stored: Any, texts: Collection[str] = ()) -> Any:
    """Finds each text among `texts`, by its digest. Raises LookupError for one that is not."""
    match stored:
        case {"salt": salt, "digest": digest}:
            return {Digest.of(x).salted(salt)["digest"]: x for x in texts}[digest]
        case {"array": items, "dtype": dtype, "shape": shape}:
            return np.array(items, dtype).reshape(shape)[()]
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return [from_json(item, texts) for item in items]
        case {"tuple": items}:
            return tuple(from_json(item, texts) for item in items)
        case {"dict": pairs}:
            return {from_json(key, texts): from_json(item, texts) for key, item in pairs}
    return stored
