"""The dialogue task as a JAX env."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from jaxppo._config.fields import FRACTION, Checked, Limit, setting
from jaxppo._utils.files import local_path
from jaxppo._utils.messages import suggest
from jaxppo.dialogue import _tracker
from jaxppo.dialogue._acts import Act, ActLayout, all_acts
from jaxppo.dialogue._database import Record, clean_records, read_records
from jaxppo.dialogue._domains import MULTIWOZ, Domain, as_domain, check_domains
from jaxppo.dialogue._dynamics import DialogueState, Dynamics
from jaxppo.dialogue._town import town
from jaxppo.envs import Step
from jaxppo.types import Array

_TURNS = Limit("from 1 to 100", lambda x: 1 <= x <= 100)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Simulator(Checked):
    """A simulated user, a tracker and a database. An action is a bit for each of `acts`."""

    database: str | os.PathLike[str] | None = setting(
        None,
        "A folder with a <domain>_db.json for each domain. None: a generated town.",
        free_on_resume=True,
    )
    # The second type is the one that can be typed as a flag.
    domains: tuple[Any, ...] | tuple[str, ...] = setting(
        tuple(MULTIWOZ), "Names of MultiWOZ's domains. In Python also Domains of your own."
    )
    error_rate: float = setting(0.0, "The chance that a user's act is misheard.", FRACTION)
    patience: int = setting(3, "The user leaves at this many annoying turns.", _TURNS)
    max_turns: int = setting(20, "The user leaves after this many turns.", _TURNS)
    # A run stores this, so a database may move, but not change.
    _digest: str | None = dataclasses.field(
        default=None, init=False, repr=False, metadata={"stored_as": "digest"}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_domains(self._domains)
        given = zip(self.domains, self._domains, strict=True)
        object.__setattr__(self, "domains", tuple(x if isinstance(x, str) else d for x, d in given))
        digest = None
        if self.database is None:
            for domain in self._domains:
                if domain.name not in MULTIWOZ:
                    raise ValueError(
                        f"The generated town has no {domain.name!r}. Set database to a folder "
                        f"with {domain.name}_db.json."
                    )
        else:
            object.__setattr__(self, "database", _folder(os.fspath(self.database)))
            digest = hashlib.sha256(json.dumps(self._records, sort_keys=True).encode()).hexdigest()
        object.__setattr__(self, "_digest", digest)

    @functools.cached_property
    def acts(self) -> tuple[Act, ...]:
        """The (domain, intent, slot) of each bit of an action."""
        return all_acts(self._domains)

    @property
    def observation_space(self) -> spaces.Dict:
        layout = ActLayout.of(self._domains)
        return _tracker.observation_space(layout, len(self.domains), len(self.acts))

    @property
    def action_space(self) -> spaces.MultiBinary:
        return spaces.MultiBinary(len(self.acts))

    def reset(self, key: Array) -> tuple[DialogueState, dict[str, Array]]:
        """Starts a dialogue with a training goal, which is never one of the analyzer's."""
        goal_key, key = jax.random.split(key)
        goals = jnp.asarray(self._dynamics.goals.training)
        goal = goals[jax.random.bits(goal_key, dtype=jnp.uint32) % len(goals)]
        state, _ = self._dynamics.begin(goal, key)
        return state, self._dynamics.observe(state)

    def step(self, state: DialogueState, action: Array, key: Array) -> Step:
        """Plays a system turn and the user's reply. Acts that the mask forbids are not said."""
        if jnp.shape(action) != (len(self.acts),):
            raise ValueError(f"action has the shape {jnp.shape(action)}, not ({len(self.acts)},).")
        state, turn, _ = self._dynamics.turn(state, action, key)
        info = {"success_rate": turn.success, "completion": turn.completed}
        # The user's leaving is part of the task, and the policy sees it coming: no truncation.
        return Step(state, self._dynamics.observe(state), turn.reward, turn.ended, False, info)

    def encode(self, acts: Iterable[tuple[str | None, ...]]) -> np.ndarray:
        """Returns the action that says these acts: (domain, intent) or (domain, intent, slot)."""
        action = np.zeros(len(self.acts), np.int8)
        for act in acts:
            if (named := (*act, None)[:3]) not in self.acts:
                known = [str(tuple(filter(None, act))) for act in self.acts]
                raise ValueError(f"There is no act {act!r}. {suggest(str(tuple(act)), known)}")
            action[self.acts.index(named)] = 1
        return action

    def decode(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Puts one observation into words, for a hand-written policy or for debugging."""
        domain = self._domains[int(np.argmax(observation["domain"]))]
        layout = ActLayout.of(self._domains)

        def named(key: str, names: Iterable[Any]) -> list[Any]:
            return [name for name, bit in zip(names, observation[key], strict=False) if bit]

        return {
            "domain": domain.name,
            "constraints": named("constraints", domain.constraints),
            "details": named("details", domain.booking),
            "doubtful": named("doubtful", layout.slot_names(domain)),
            "requested": named("requested", domain.requests),
            "status": named("status", _tracker.STATUS),
            "matches": named("matches", _tracker.MATCH_COUNTS)[0],
            "user_acts": named("user_acts", layout.user_names(domain)),
            "system_acts": named("system_acts", layout.system_names(domain)),
            "allowed": named("action_mask", self.acts),
            "elapsed": float(observation["elapsed"][0]),
        }

    @functools.cached_property
    def _domains(self) -> tuple[Domain, ...]:
        return tuple(map(as_domain, self.domains))

    @functools.cached_property
    def _records(self) -> list[list[Record]]:
        if self.database is None:
            return [clean_records(town()[domain.name], domain) for domain in self._domains]
        return [read_records(Path(self.database), domain) for domain in self._domains]

    @functools.cached_property
    def _dynamics(self) -> Dynamics:
        limits = self.patience, self.max_turns
        return Dynamics(self._domains, self._records, self.error_rate, *limits)


def _folder(given: str) -> str:
    """Returns the absolute path, so that a stored run finds it from any working directory."""
    if not given:
        raise ValueError("database is empty; give a folder, or None for the generated town.")
    path = local_path(given, "database").resolve()
    if not path.exists():
        raise FileNotFoundError(f"database is {given!r}, but the folder {path} does not exist.")
    if not path.is_dir():
        raise NotADirectoryError(f"database is the file {given!r}; give the folder that holds it.")
    return str(path)


def is_stored_simulator(env: Any) -> bool:
    return isinstance(env, Mapping) and env.get("type") == Simulator.__name__


def from_stored(stored: Mapping[str, Any], **changes: Any) -> Simulator:
    fields = {name: value for name, value in stored.items() if name not in ("type", "digest")}
    try:
        simulator = Simulator(**fields | changes)
    except FileNotFoundError as error:
        if "database" in changes:
            raise
        raise FileNotFoundError(
            f"The run's database cannot be read: {error} If it has moved, name its folder with "
            "`jaxppo analyze --database`, or pass analyze a Simulator."
        ) from None
    if simulator._digest != stored.get("digest"):
        message = (
            f"The records in {simulator.database} differ from those that the run trained on, and "
            "so do the test goals."
        )
        if "database" not in changes:
            raise ValueError(
                f"{message} Restore them. To use these, name their folder with `jaxppo analyze "
                "--database`, or pass analyze a Simulator."
            )
        warnings.warn(message, stacklevel=2)
    return simulator
