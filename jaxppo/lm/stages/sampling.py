"""The settings of sampling and of conversations, which a config and an agent share."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxppo._config.fields import NON_NEGATIVE, POSITIVE, Checked, Limit, setting
from jaxppo._config.importing import import_named
from jaxppo.lm.conversations import ConversationEnv, placeholder_prompts
from jaxppo.lm.data import ROWS, TOKENS, Prompts, arithmetic, chats, load_prompts
from jaxppo.lm.models import Sampler
from jaxppo.lm.rewards import name_of

TOP_P = Limit("above 0, and at most 1", lambda x: 0 < x <= 1)
BUILT_IN_TOOLS = {"calculator": arithmetic.calculator}
_MOST_STOP_BYTES, _MOST_STOP_STRINGS = 256, 32
_SECONDS_IN_A_DAY = 86_400


@dataclasses.dataclass(frozen=True)
class Sampling(Checked):
    max_new_tokens: int | None = setting(
        None, "The length limit. None: the run's.", POSITIVE, most=TOKENS
    )
    temperature: float | None = setting(None, "0 is greedy. None: the run's.", NON_NEGATIVE)
    seed: int | None = setting(
        None, "Seeds the sampling.", Limit("0 to 2^32 - 1", lambda x: 0 <= x < 2**32)
    )
    samples: int = setting(1, "Completions of each prompt.", POSITIVE, most=ROWS)
    top_k: int | None = setting(None, "Sample from the k likeliest tokens.", POSITIVE)
    top_p: float | None = setting(None, "Sample from the likeliest that hold this share.", TOP_P)
    stop_strings: tuple[str, ...] | None = setting(
        None, "Texts that end a completion. None: the run's."
    )

    def __post_init__(self) -> None:
        if isinstance(self.stop_strings, str):
            object.__setattr__(self, "stop_strings", (self.stop_strings,))
        super().__post_init__()
        check_stop_strings(self.stop_strings or ())


def check_stop_strings(strings: Sequence[str]) -> None:
    if "" in strings:
        raise ValueError("stop_strings has an empty text, which would stop every completion.")
    chats.check_text(whole := "".join(strings))
    if typed := next((x for x in strings if re.search(r"\\[nt](?![a-z])", x)), None):
        warnings.warn(
            f"The stop string {typed!r} has a backslash and a letter, not a new line or a tab. For "
            "those, write $'\\n' in a shell, and double quotes in TOML.",
            stacklevel=2,
        )
    if len(whole.encode()) > _MOST_STOP_BYTES or len(strings) > _MOST_STOP_STRINGS:
        raise ValueError(
            f"stop_strings has {len(strings):,} texts of {len(whole.encode()):,} bytes in all, but "
            f"the limits are {_MOST_STOP_STRINGS} and {_MOST_STOP_BYTES}."
        )


def _read_tools(names: Any, old: Any) -> list[Callable[..., Any]]:
    return list(map(import_named, names if isinstance(names, list) else [names]))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TurnSettings(Checked):
    env: Any = setting(
        None,
        "A class or function that makes a TextEnv, for each conversation.",
        read=lambda name, old: import_named(name),
    )
    tools: tuple[Callable[..., Any], ...] = setting(
        (), "Functions that the model may call.", read=_read_tools
    )
    max_turns: int = setting(8, "The most replies in a conversation.", POSITIVE, most=TOKENS)
    tool_timeout: float = setting(
        30.0,
        "The seconds that a tool's call may take.",
        Limit("above 0, and at most a day", lambda x: 0 < x <= _SECONDS_IN_A_DAY),
        free_on_resume=True,
    )

    def __post_init__(self) -> None:
        if self.tools is None or callable(self.tools):
            object.__setattr__(self, "tools", (self.tools,) if self.tools else ())
        super().__post_init__()
        if self.env is not None and not callable(self.env):
            raise TypeError(
                f"env is a {type(self.env).__name__}, but each conversation needs one of its own. "
                "Give the class, or a function that makes one."
            )
        if self.tools and self.max_turns == 1:
            raise ValueError("max_turns is 1, so the model could never read a tool's answer.")


def make_conversation_env(turns: TurnSettings, sampler: Sampler) -> ConversationEnv | None:
    if turns.env is None and not turns.tools:
        return None
    if not sampler.can_stop:
        raise ValueError("No token or text ends a turn. Give stop_tokens or stop_strings.")
    return ConversationEnv(
        sampler.tokenizer, turns.env, turns.tools, turns.max_turns, turns.tool_timeout
    )


def rows_of(
    turns: TurnSettings, given: Any, column: str | None, origin: str = "prompts", **options: Any
) -> Prompts:
    counted = None if turns.env is None else placeholder_prompts(given, origin)
    return counted or load_prompts(given, column, origin, **options)


def turns_record(turns: TurnSettings) -> dict[str, Any]:
    """Returns what a run stores of its conversations. Code is stored by name alone."""
    record = {
        "env": turns.env and name_of(turns.env),
        "tools": [tool.__name__ for tool in turns.tools],
        "built_in": all(tool in BUILT_IN_TOOLS.values() for tool in turns.tools),
        "max_turns": turns.max_turns,
        "tool_timeout": turns.tool_timeout,
    }
    return {"turns": record} if turns.env or turns.tools else {}
