"""`jaxppo eval`."""

import dataclasses
import itertools
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import jaxppo
from jaxppo._config.description import describe
from jaxppo._config.fields import POSITIVE, refuse_unused, setting, with_default
from jaxppo._env_task import EvaluationSettings
from jaxppo._store.digests import holds_digest, salted
from jaxppo._store.folder import RunFolder
from jaxppo._store.migrations import env_kwargs_of
from jaxppo._utils.files import check_local
from jaxppo._utils.messages import printable
from jaxppo.cli._flags import parse, subject
from jaxppo.envs import env_name, module_in


@dataclasses.dataclass(frozen=True)
class _EvalFlags(EvaluationSettings):
    episodes: int = with_default(EvaluationSettings, "episodes", 100)
    env: str | None = setting(None, "The env's name. None: the one that the run trained in.")
    env_kwargs: Mapping[str, Any] = setting(
        {}, "Arguments for the env. The run's own env keeps its others.", private=True
    )
    checkpoint: Literal["latest", "best", "imitation"] | int = setting(
        "latest", "Which weights to score. A number is an iteration that was kept."
    )
    video: str | None = setting(
        None, "Also film episodes, to this .mp4 or .gif file. With no file: DIR/video.mp4."
    )
    video_episodes: int = setting(1, "How many episodes to film.", POSITIVE)
    render_kwargs: Mapping[str, Any] = setting(
        {}, "Arguments for a JAX env's render, such as Playground's camera.", private=True
    )
    json: bool = setting(False, "Print JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_local(self.video, "video")
        if self.video is None:
            refuse_unused(self, "there is no --video", "video_episodes", "render_kwargs")


def run(arguments: list[str]) -> None:
    run_dir, rest = subject(arguments, "a run's folder")
    folder = RunFolder(run_dir)
    record = folder.read() if folder.record.is_file() else {}
    if record and record["agent"]["kind"] in ("rlhf", "sft", "reward", "dpo"):
        from jaxppo.cli import _eval_language

        return _eval_language.run(run_dir, record, rest)
    rest = _with_video_path(rest, folder.path / "video.mp4")
    flags = parse(_EvalFlags(), rest, "jaxppo eval DIR", "Scores a run's agent.")
    agent = jaxppo.load(run_dir, flags.checkpoint)
    assert isinstance(agent, jaxppo.Agent)
    env = flags.env or _stored_env(record["config"]["env"])
    settings = {
        field.name: getattr(flags, field.name) for field in dataclasses.fields(EvaluationSettings)
    }
    settings["env_kwargs"] = _env_kwargs(record, env, flags.env_kwargs)
    # Filmed first, so that an env that cannot draw is refused at once.
    filmed = _film(agent, env, flags, settings) if flags.video is not None else {}
    scores = jaxppo.evaluate(agent, env, **settings)
    _print_scores(scores, env_name(env), settings["env_kwargs"], flags, filmed)


def _print_scores(
    scores: Any, env: str, kwargs: Mapping[str, Any], flags: _EvalFlags, filmed: Mapping[str, Any]
) -> None:
    unfinished = int((~scores.finished).sum())
    if flags.json:
        means = {n: getattr(scores, n) for n in ("mean_return", "std_return", "mean_length")}
        counts = {"episodes": flags.episodes, "unfinished": unfinished}
        returns = {"returns": scores.returns.tolist()}
        print(json.dumps({"env": env, **counts, **means, **returns, **filmed}))
    else:
        if kwargs:
            numbers = {
                n: "..." if holds_digest(salted(describe(x, True), "")) else x
                for n, x in kwargs.items()
            }
            print(f"env_kwargs: {printable(repr(numbers)):.500}")
        print(
            f"{printable(env)}: return {scores.mean_return:.2f} (std {scores.std_return:.2f}), "
            f"length {scores.mean_length:.1f}, over {flags.episodes} episodes"
            + (f", {unfinished} of them cut short by --max-steps" if unfinished else "")
        )
        if filmed:
            returns_shown = ", ".join(f"{x:.2f}" for x in filmed["video_returns"])
            print(f"video: {printable(flags.video)}, return {returns_shown}")


def _with_video_path(arguments: list[str], default: Path) -> list[str]:
    """Completes a --video that has no file after it."""
    return [
        f"--video={default}" if argument == "--video" and after.startswith("-") else argument
        for argument, after in itertools.pairwise([*arguments, "-"])
    ]


def _film(agent: Any, env: str, flags: Any, settings: dict[str, Any]) -> dict[str, Any]:
    # pygame would greet on stdout, and look for a screen and a sound card.
    quiet = {
        "PYGAME_HIDE_SUPPORT_PROMPT": "1",
        "SDL_VIDEODRIVER": "dummy",
        "SDL_AUDIODRIVER": "dummy",
    }
    os.environ.update(quiet | dict(os.environ))
    options = settings | {"episodes": flags.video_episodes, "render_kwargs": flags.render_kwargs}
    scores = jaxppo.record_video(agent, env, flags.video, **options)
    return {"video": flags.video, "video_returns": scores.returns.tolist()}


def _stored_env(name: Any) -> Any:
    if not isinstance(name, str):
        from jaxppo.dialogue import from_stored, is_stored_simulator

        if is_stored_simulator(name):
            return from_stored(name)
        raise ValueError("The run's env was not given by name, so name one with --env.")
    if module_in(name) and name != jaxppo.presets.convlab.env:
        raise ValueError(
            f"The run's env {name!r} would import a module. If you trust it, add --env "
            f"{shlex.quote(name)}"
        )
    return name


def _env_kwargs(record: Mapping[str, Any], env: Any, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `changes`, over the run's own arguments if `env` is the one that it trained in."""
    own = record["config"]["env"]
    if isinstance(own, str) and own.rpartition(":")[2] != str(env).rpartition(":")[2]:
        return dict(changes)
    if lost := [x for x in record["agent"].get("inexact_env_kwargs", ()) if x not in changes]:
        flags = " ".join(f"--env-kwargs.{printable(name)} VALUE" for name in lost)
        raise ValueError(
            f"The run's env_kwargs has {', '.join(map(repr, lost))}, and a run stores only "
            f"numbers, flags and lists of those. Give the rest again, with {flags}, or call "
            "jaxppo.evaluate."
        )
    return env_kwargs_of(record) | dict(changes)
