"""A text that a user passes to their own code or env is never stored, logged or printed."""

import dataclasses
import json
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from host_envs import HostCounter
from probes import Counter, tiny
from rlhf_runs import tiny_rlhf
from tiny_models import write_model

import jaxppo
from jaxppo import cli, lm, losses
from jaxppo._tools.sweeps.grid import expand

MARK = "zq7mark"
NAMES = ("token", "openai_key", "mode", "url", "a", "level", "headers", "name")


@dataclasses.dataclass(frozen=True)
class Box:
    inside: object = dataclasses.field(metadata={"help": "As HfArgumentParser reads it."})


class Client:
    def __init__(self, login):
        self.login, self.copy = login, MARK


def hidden(random, depth=0):
    """A marked text, within any nest of containers."""
    text = f"{MARK}{random.integers(10**6)}"
    inner = partial(hidden, random, depth + 1)
    forms = (
        lambda: text,
        lambda: Path(text),
        lambda: text.encode(),
        lambda: np.array([text]),
        lambda: {text: 1},
        lambda: {text},
        lambda: [text] * 70,
        lambda: [1, inner()],
        lambda: (inner(),),
        lambda: {"type": inner()},
        lambda: Box(inner()),
        lambda: Client(inner()),
        lambda: partial(make, note=inner()),
    )
    return forms[random.integers(len(forms) if depth < 2 else 3)]()


def arguments(random):
    return {name: hidden(random) for name in NAMES}


def make(**options):
    return Told()


class Told(HostCounter):
    told = ()

    def tell(self, *texts, **more):
        self.told += texts


def tell(text, progress):
    if progress.iteration == 1:
        progress.envs.call("tell", text, again={text: text})
        progress.envs.set("told", (text,))


@dataclasses.dataclass(frozen=True)
class Mine(jaxppo.Method):
    note: object = None

    def __call__(self, now, batch):
        return now.entropy


@dataclasses.dataclass(frozen=True)
class Noted(Counter):
    note: object = None


@dataclasses.dataclass
class Judge:
    token: object

    def __call__(self, completions, **columns):
        return [len(x) for x in completions]


def with_host_env(random):
    own = Mine(hidden(random))
    return tiny(
        env=partial(make, more=hidden(random)),
        env_kwargs=arguments(random),
        eval_env=partial(make, **arguments(random)),
        methods={"mine": own},
        loss_terms={"own": losses.Term(own, 0.1)},
        callbacks=[partial(tell, MARK)],
        **{"eval_every": 1, "eval_episodes": 1, "total_steps": 64},
    )


def with_jax_env(random):
    return tiny(env=Noted(note=hidden(random)), total_steps=64)


def with_language(random):
    rows = [{"prompt": x, "login": f"{MARK}{x}"} for x in "abcd"]
    judge = Judge(hidden(random))
    reward = {"a": judge, "b": lm.Weighted(partial(judge, **arguments(random)), 0.5)}
    return tiny_rlhf(
        write_model(Path("model"), "llama"),
        **{"reward": reward, "prompts": rows, "eval_prompts": rows, "eval_every": 1},
        iterations=1,
    )


def refusal(call, *given, **named):
    with pytest.raises((ValueError, TypeError)) as caught:
        call(*given, **named)
    return "".join(traceback.format_exception(caught.value))


def assert_clean(*texts, folder="run"):
    assert MARK not in "".join(map(str, texts))
    files = list(Path(folder).rglob("*"))
    assert files
    assert not [
        x for x in files if MARK in x.name or (x.is_file() and MARK.encode() in x.read_bytes())
    ]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("build", [with_host_env, with_jax_env, with_language])
def test_no_marked_text_is_in_the_folder_the_logs_wandbs_config_or_a_refusal(
    build, seed, capfd, recwarn, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    fields = {"run_dir": "run", "wandb_project": "p", "quiet": False}
    config, same, other = (
        build(np.random.default_rng(x)).replace(**fields) for x in (seed, seed, seed + 2)
    )
    jaxppo.train(config)
    assert jaxppo.train(same).iterations == 1
    error = refusal(jaxppo.train, other)
    assert "accept_changes" in error
    jaxppo.train(other.replace(accept_changes=True))
    sent = wandb.init.call_args.kwargs
    assert sent["config"]["seed"] == 0
    assert_clean(error, sent, *capfd.readouterr(), *(x.message for x in recwarn))


def test_no_error_about_a_config_prints_a_marked_text():
    random = np.random.default_rng(0)
    code, made = partial(make, **arguments(random)), Box(MARK)
    wrong = [
        *({name: code} for name in ("network", "optimizer", "seed", "imitation", "heads")),
        *({name: made} for name in ("env", "eval_env", "callbacks", "advantage", "loss_terms")),
        *({name: {"a": code}} for name in ("methods", "loss_terms", "heads")),
        {"env_kwargs": MARK},
        {"env_kwargs": [("token", MARK)]},
        {"env": Counter(), "env_kwargs": {"token": MARK}},
        {"env": "gymnasium:CartPole-v1", "env_kwargs": {"token": MARK}},
        {"env": "CartPole-v1", "env_kwargs": {"token": MARK}},
    ]
    errors = [refusal(lambda x: jaxppo.train(tiny(**x)), x) for x in wrong]
    errors += [refusal(tiny_rlhf, "m", **{x: made}) for x in ("reward", "env", "tools", "critic")]
    errors += [refusal(lm.Weighted, made), refusal(lm.from_trl, [code])]
    errors += [refusal(jaxppo.Imitation, expert=made)]
    errors += [refusal(jaxppo.sweep, tiny(env=make), {"env_kwargs.token": MARK})]
    assert [x.splitlines()[-1] for x in errors if MARK in x] == []


def test_a_sweep_over_texts_names_none_and_finds_its_members_again(capfd):
    config, texts = (
        tiny(env=make, run_dir="run", total_steps=64, quiet=False),
        [MARK + x for x in "abc"],
    )
    first = jaxppo.sweep(config, {"env_kwargs.token": texts[1:]})
    then = jaxppo.sweep(config, {"env_kwargs.token": texts})
    assert [x.run_dir for x in then][1:] == [x.run_dir for x in first]
    assert_clean(then, *capfd.readouterr())


def test_a_sweep_names_no_text_in_a_part_that_the_grid_brings():
    grid = {"env.note": [MARK, MARK + "2"], "env": [Noted(), Noted(4)]}
    assert MARK not in str([x.name for x in expand(tiny(env="CartPole-v1"), grid)])


@pytest.mark.parametrize("values", [[f"={MARK},"], [f"=[{MARK}"], ["=a", MARK]])
def test_a_mistyped_grid_prints_no_text(values, capsys):
    grid = ["env_kwargs.token" + values[0], *values[1:]]
    assert cli.main(["sweep", "gymnasium:CartPole-v1", "--grid", *grid]) == 1
    error = capsys.readouterr().err
    assert "grid" in error
    assert MARK not in error


def test_runs_side_by_side_share_a_salt_and_others_do_not():
    def digest(folder):
        jaxppo.train(tiny(env=make, env_kwargs={"a": MARK}, run_dir=folder, total_steps=64))
        return json.loads(Path(folder, "run.json").read_text())["config"]["env_kwargs"]["a"]

    assert digest("a/1") == digest("a/2") != digest("b/1")


def test_eval_asks_for_a_text_again(capsys):
    kwargs = {"map_name": "8x8", "is_slippery": False}
    jaxppo.train(tiny(env="FrozenLake-v1", env_kwargs=kwargs, run_dir="run", total_steps=64))
    assert cli.main(["eval", "run"]) == 1
    assert "--env-kwargs.map_name VALUE" in capsys.readouterr().err
    cli.main(["eval", "run", "--episodes=1", "--env-kwargs.map_name", "8x8"])
    assert "{'map_name': '...', 'is_slippery': False}" in capsys.readouterr().out


def test_a_resume_repeats_a_callbacks_text_if_a_callback_still_holds_it():
    config, seen = tiny(env=make, run_dir="run", total_steps=64), []
    jaxppo.train(config.replace(callbacks=[partial(tell, MARK)]))
    config = config.replace(total_steps=128, callbacks=[lambda x: seen.extend(x.envs.get("told"))])
    assert "gave the envs' 'tell' a text" in refusal(jaxppo.train, config)
    jaxppo.train(config.replace(callbacks=[*config.callbacks, partial(tell, MARK)]))
    assert seen == [(MARK,)] * 4
    assert_clean()


def test_an_older_run_is_compared_by_its_texts_and_then_loses_them():
    """It has the record that format 2 gave: texts in clear, but for a few with telling names."""
    headers = {"Accept": MARK, "Authorization": "left out"}
    kwargs = {"token": MARK, "api_key": "left out", "headers": headers}
    config = tiny(env=make, env_kwargs=kwargs, methods={"mine": Mine(MARK)}, run_dir="run")
    jaxppo.train(config.replace(total_steps=64))
    record = json.loads((path := Path("run/run.json")).read_text())
    record = {x: record[x] for x in ("config", "agent")} | {"format_version": 2, "details": {}}
    record["config"]["env_kwargs"] = {"token": MARK, "headers": {"Accept": MARK}}
    record["config"]["methods"]["mine"]["note"] = MARK
    record["agent"]["inexact_env_kwargs"] = ["api_key", "headers"]
    path.write_text(json.dumps(record))
    other = config.replace(env_kwargs=kwargs | {"token": "b"}, methods={"mine": Mine("b")})
    error = refusal(jaxppo.train, other)
    assert "env_kwargs.token has changed; methods.mine.note has changed." in error
    assert jaxppo.train(config.replace(total_steps=64)).iterations == 1
    assert_clean(error)


def test_a_files_name_cannot_steer_the_terminal():
    name = "\x1b[2J"
    Path("sweep").mkdir()
    record = {"format_version": 1, "members": {"a": {name: "1"}}}
    Path("sweep/sweep.json").write_text(json.dumps(record))
    with pytest.raises(FileNotFoundError, match=r"^\\x1b"):
        jaxppo.load(name)
    error = refusal(jaxppo.sweep, tiny(run_dir="sweep"), {"seed": [0]})
    assert "a sweep over \\x1b[2J" in error
    assert name not in error


def test_a_stored_networks_name_cannot_steer_the_terminal():
    jaxppo.train(tiny(run_dir="run", total_steps=64))
    record = json.loads((path := Path("run/run.json")).read_text())
    record["config"]["network"] = {"callable": "\x1b[2J"}
    path.write_text(json.dumps(record))
    assert "\\x1b[2J" in refusal(jaxppo.load, "run")
