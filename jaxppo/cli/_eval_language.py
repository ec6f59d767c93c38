"""`jaxppo eval` for a language model: its completions' rewards, or its loss on held-out data."""

import dataclasses
import json
import sys
from typing import Any, Literal

import jaxppo
from jaxppo._config.fields import Checked, setting, with_default
from jaxppo._store.digests import holds_digest
from jaxppo.cli._flags import parse
from jaxppo.cli._sources import find_config
from jaxppo.lm import (
    BUILT_IN_TOOLS,
    LanguageAgent,
    RewardModel,
    RLHFConfig,
    Sampling,
    as_json_data,
    evaluation_seed,
    held_out_files,
    is_pattern,
    reward_from_table,
    score_run,
)


@dataclasses.dataclass(frozen=True)
class _RunFlags(Checked):
    checkpoint: Literal["latest", "best", "reference"] | int = setting(
        "latest", "Which weights to score. The reference is the model before training."
    )
    model: str | None = setting(None, "Where the run's starting model is, if it has moved.")
    json: bool = setting(False, "Print JSON, with any completions.")


@dataclasses.dataclass(frozen=True)
class _GenerationFlags(_RunFlags, Sampling):
    seed: int | None = with_default(Sampling, "seed", 0)
    prompts: str | None = setting(None, "A prompt file. None: the run's eval_prompts.")
    prompt_column: str | None = setting(None, "None: as the row's layout has it.")
    reward: RewardModel | None = setting(None, "None: the run's reward.")
    config: str | None = setting(None, "A TOML file, whose reward, env and tools are imported.")


@dataclasses.dataclass(frozen=True)
class _LossFlags(_RunFlags):
    data: str | None = setting(None, "A file or a pattern. None: the run's eval_data.")


def run(run_dir: str, record: dict[str, Any], arguments: list[str]) -> None:
    kind = record["agent"]["kind"]
    prompted = any(argument.partition("=")[0] == "--prompts" for argument in arguments)
    generates = kind == "rlhf" or (kind != "reward" and prompted)
    (_score_completions if generates else _score_data)(run_dir, record, arguments)


def _score_data(run_dir: str, record: dict[str, Any], arguments: list[str]) -> None:
    description = "Gives the loss on held-out data. With --prompts, a language model generates."
    flags = parse(_LossFlags(), arguments, "jaxppo eval DIR", description)
    # A short list is stored whole.
    data = (
        flags.data or held_out_files(record["agent"]["eval_data"]) or record["config"]["eval_data"]
    )
    if not isinstance(data, str | list):
        raise ValueError("The run stored no held-out data, so name a file with --data.")
    params = None
    if flags.checkpoint != "reference":
        params = jaxppo.load(run_dir, flags.checkpoint, model=flags.model).params
    scores = {
        n.removeprefix("eval/"): x for n, x in score_run(record, data, params, flags.model).items()
    }
    if flags.json:
        print(json.dumps(scores))
        return
    count, unit = scores.pop("count"), "pairs" if "accuracy" in scores else "tokens"
    print(
        ", ".join(f"{n} {scores[n]:.4g}" for n in sorted(scores, key=lambda n: n != "loss"))
        + f", over {count:,.0f} {unit}"
    )


def _score_completions(run_dir: str, record: dict[str, Any], arguments: list[str]) -> None:
    config, stored = record["config"], record["agent"]
    mix: Any = stored.get("reward") and reward_from_table(stored["reward"])
    lone = mix["score"] if mix and list(mix) == ["score"] else None
    # With no flags, this repeats the run's own evaluation.
    own = _GenerationFlags(
        seed=evaluation_seed(config["seed"]),
        samples=config.get("eval_samples", 1),
        temperature=config.get("eval_temperature"),
        top_k=config.get("eval_top_k"),
        top_p=config.get("eval_top_p"),
        reward=lone if isinstance(lone, RewardModel) else None,
        prompt_column=config.get("prompt_column"),
    )
    flags = parse(own, arguments, "jaxppo eval DIR", "Scores a language model's completions.")
    files = [] if flags.prompts else held_out_files(stored["eval_prompts"])
    # A short list is stored whole.
    prompts: Any = flags.prompts or files or config["eval_prompts"]
    code = _code_of(flags.config, stored.get("turns", {}))
    if code.get("env") and isinstance(prompts, str) and prompts.isdecimal():
        prompts = int(prompts)
    if not isinstance(prompts, str | list | int) or holds_digest(prompts):
        raise ValueError("The run stored no held-out prompts, so name a file with --prompts.")
    if gone := next((path for path in files if not (path.exists() or is_pattern(path))), None):
        raise FileNotFoundError(f"The run's eval_prompts, {gone}, are gone. Use --prompts.")
    named = code.pop("reward", None)
    if flags.config and named is None and mix is None and config.get("reward") is not None:
        print(f"note: {flags.config} lacks the reward that the run had.", file=sys.stderr)
    reward = named if named and flags.reward == own.reward else flags.reward or mix
    old, new = own.reward, flags.reward
    if old and new and new.model != old.model and new.revision == old.revision:
        reward = reward.replace(revision=None)  # The run's commit is not the other model's.
    if reward is None and config.get("reward") is not None and not flags.config:
        print(
            "note: the run's reward is Python code, which is not stored, so there is no return. "
            "Pass --config or --reward.model, or call "
            "jaxppo.load(run_dir).evaluate(prompts, reward).",
            file=sys.stderr,
        )
    untrained = flags.checkpoint == "reference"
    agent = jaxppo.load(run_dir, "latest" if untrained else flags.checkpoint, model=flags.model)
    assert isinstance(agent, LanguageAgent)
    sampling = {field.name: getattr(flags, field.name) for field in dataclasses.fields(Sampling)}
    report = (agent.reference if untrained else agent).evaluate(
        prompts, reward, prompt_column=flags.prompt_column, **sampling, **code
    )
    if not flags.json:
        encoding = sys.stdout.encoding or "utf-8"  # A model may write any character.
        print(str(report).encode(encoding, "backslashreplace").decode(encoding))
        return
    means = {name: getattr(report, name) for name in ("mean_return", "mean_kl", "mean_length")}
    print(json.dumps(as_json_data(means | vars(report))))


def _code_of(source: str | None, turns: dict[str, Any]) -> dict[str, Any]:
    """Imports the code that a user's file names. A record can name only what jaxppo ships."""
    if source:
        if not isinstance(config := find_config(source), RLHFConfig):
            raise ValueError(f"--config is {source}, which describes no RLHF run.")
        return {name: getattr(config, name) or None for name in ("reward", "env", "tools")}
    if turns.get("env") or (turns.get("tools") and not turns["built_in"]):
        raise ValueError(
            "The run's env or tools are Python code, which is not stored. Name their TOML file "
            "with --config, or call jaxppo.load(run_dir).evaluate(prompts, env=..., tools=...)."
        )
    return {"tools": [BUILT_IN_TOOLS[name] for name in turns.get("tools", ())]}
