import contextlib
import dataclasses
import json
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from host_envs import HostCounter
from probes import Counter, Sign, assert_same_run, assert_trees_close, differ, tiny

import jaxppo
from jaxppo import losses, networks
from jaxppo._config.settings import Settings
from jaxppo._tools.sweeps import stack
from jaxppo.cli import main
from jaxppo.run import bookkeeping


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(stack.worker_count, "cores", lambda: 2)


def alone(member):
    return jaxppo.train(member.config.replace(run_dir=None, quiet=True))


def drift(now, batch):
    return (now.log_prob - batch.log_prob) ** 2


@contextlib.contextmanager
def compilations():
    """Lists the programs that are compiled, or fetched from the cache."""
    names = []

    def listen(event, seconds, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


def test_every_coefficient_is_traced_and_a_member_is_its_single_run():
    config = tiny(
        env="Pendulum-v1",
        anneal_learning_rate=True,
        loss_terms={"drift": losses.Term(drift)},
        eval_every=3,
    )
    # No swept value is the config's own, so a coefficient that was not traced would show.
    coefficients = {
        "critic_learning_rate": 0.02,
        "max_grad_norm": 2.0,
        "target_kl": 0.002,
        "gae_lambda": 0.5,
        "clip": 0.05,
        "dual_clip": 1.05,
        "value_clip": 0.01,
        "value_coef": 2.0,
        "entropy_coef": 0.1,
        "loss_terms.drift.weight": 3.0,
    }
    grid = {"seed": [5, 6, 7], "learning_rate": [0.0, 0.02], "gamma": [0.8]}
    grid |= {name: [value] for name, value in coefficients.items()}
    with compilations() as names:
        result = jaxppo.sweep(config, grid, chunk_size=4)
    assert [sum(part in name for name in names) for part in ("advance", "first_state")] == [1, 1]
    assert [(m.values["learning_rate"], m.values["seed"]) for m in result] == [
        (rate, seed) for rate in (0.0, 0.02) for seed in (5, 6, 7)
    ]
    (member,) = result.select(learning_rate=0.02, seed=6)
    assert member.history["update/braked"].any()
    assert not result[1].history["update/braked"].any()
    assert_same_run(member, alone(member))
    assert differ(result[4].agent.params, result[5].agent.params)


@pytest.mark.four_cpus
def test_members_spread_over_devices_match_runs_on_those_devices(capsys):
    """With memory, imitation and a KL term, none of which the sweep has code for."""
    observations = np.random.default_rng(0).normal(size=(32, 4))
    imitation = jaxppo.Imitation(
        observations=observations,
        actions=(observations[:, 2] > 0).astype(int),
        episode_ends=np.arange(32) % 8 == 7,
        epochs=1,
        kl_coef=0.5,
    )
    network = networks.GRU(4, networks.MLP((4,)))
    config = tiny(network=network, imitation=imitation, devices=2, quiet=False)
    result = jaxppo.sweep(config, {"seed": range(3)})
    assert "2 x cpu, 4 members at a time" in capsys.readouterr().out
    single = alone(result[2])
    assert_same_run(result[2], single)
    imitated = (jaxppo.load(run.run_dir, "imitation").params for run in (result[2], single))
    assert_trees_close(*imitated)


def test_an_interrupted_sweep_resumes_and_its_members_are_ordinary_runs(monkeypatch, capsys):
    config, grid = tiny(run_dir="sweep", checkpoint_every=1), {"seed": range(4)}
    whole = jaxppo.sweep(config.replace(run_dir="whole", checkpoint_every=None), grid, chunk_size=2)
    record = bookkeeping.Run.record

    def interrupt(run, *arguments):
        if run._config.seed == 3 and run.counts.iteration == 1:
            signal.raise_signal(signal.SIGINT)
        return record(run, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bookkeeping.Run, "record", interrupt)
        jaxppo.sweep(config, grid, chunk_size=2)
    saved = [max(os.listdir(f"sweep/seed={seed}/checkpoints/latest")) for seed in range(4)]
    assert saved == ["4", "4", "3", "2"]  # The last two resume from different iterations.
    finished = Path("sweep/seed=0/metrics.jsonl").read_bytes()

    resumed = jaxppo.sweep(config.replace(quiet=False), grid, chunk_size=2)
    assert "2 of 4 are finished" in capsys.readouterr().out
    assert Path("sweep/seed=0/metrics.jsonl").read_bytes() == finished
    for ours, theirs in zip(resumed, whole, strict=True):
        assert_same_run(ours, theirs, tolerance=0)
    assert Path("sweep/summary.json").read_text() == Path("whole/summary.json").read_text()

    with pytest.raises(ValueError, match=r"seed=0 holds .* other settings: gamma"):
        jaxppo.sweep(config.replace(gamma=0.5), grid)
    with pytest.raises(ValueError, match="a sweep over seed, and this one is over clip, seed"):
        jaxppo.sweep(config, grid | {"clip": [0.1]})
    with pytest.raises(FileExistsError, match="holds a single run"):
        jaxppo.sweep(config.replace(run_dir="sweep/seed=0"), grid)

    longer = resumed[1].config.replace(total_steps=384, checkpoint_every=None)
    history = jaxppo.train(longer).history
    assert history["iteration"].tolist() == [1, 2, 3, 4, 5, 6]
    np.testing.assert_array_equal(history["loss/total"][:4], whole[1].history["loss/total"])
    assert main(["eval", "sweep/seed=2", "--env", "gymnasium:CartPole-v1", "--episodes", "1"]) == 0
    played = jaxppo.evaluate(resumed[2].agent, "gymnasium:CartPole-v1", 1)
    assert f"CartPole-v1: return {played.mean_return:.2f} " in capsys.readouterr().out
    assert main(["eval", "sweep"]) == 1
    assert "is a sweep" in capsys.readouterr().err


def test_a_damaged_list_of_members_is_kept_and_written_again():
    config, record = tiny(env=Counter(), total_steps=64, run_dir="sweep"), Path("sweep/sweep.json")
    jaxppo.sweep(config, {"seed": [0, 1]})
    whole, log = record.read_text(), Path("sweep/seed=0/metrics.jsonl").read_text()
    record.write_text(whole[:30])
    with pytest.raises(ValueError, match=r"sweep\.json is damaged"):  # It may be another tool's.
        jaxppo.sweep(config, {"clip": [0.1]})
    with pytest.raises(ValueError, match="other settings: epochs"):
        jaxppo.sweep(config.replace(epochs=7), {"seed": [0, 1]})
    with pytest.warns(jaxppo.TrainingWarning, match=r"kept as sweep\.kept-1\.json") as caught:
        jaxppo.sweep(config, {"seed": [0, 1]})
    assert caught.pop(jaxppo.TrainingWarning).filename == __file__
    assert (record.read_text(), Path("sweep/sweep.kept-1.json").read_text()) == (whole, whole[:30])
    assert Path("sweep/seed=0/metrics.jsonl").read_text() == log
    record.write_text('{"format_version": 99, "members": {}}')
    with pytest.raises(ValueError, match="Upgrade jaxppo"):
        jaxppo.sweep(config, {"seed": [0, 1]})


def test_callbacks_see_one_member_after_another_and_init_from_can_be_swept():
    sources = jaxppo.sweep(tiny(), {"seed": [1, 2]})
    seen = []

    def stop_the_first_early(progress):
        seen.append(progress.iteration)
        return len(seen) == 2

    config = tiny(callbacks=[stop_the_first_early])
    result = jaxppo.sweep(
        config, {"init_from": [source.run_dir for source in sources], "learning_rate": [0]}
    )
    assert seen == [1, 2, 1, 2, 3, 4]
    assert [member.steps for member in result] == [128, 256]
    for member, source in zip(result, sources, strict=True):
        assert_trees_close(member.agent.params, source.agent.params)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OtherKind(Settings):
    length: int = 3

    planned_iterations = 1

    @contextlib.contextmanager
    def _open(self, stored):
        with tiny(env=lambda: HostCounter(self.length), total_steps=64).build() as task:
            yield dataclasses.replace(
                task,
                hooks=dataclasses.replace(
                    task.hooks, reporting=task.hooks.reporting._replace(checks=lambda *_: [])
                ),
            )


def test_a_member_whose_weights_overflow_is_marked_and_the_others_learn():
    config = tiny(env=Sign(), target_kl=None, max_grad_norm=None)
    with pytest.warns(jaxppo.TrainingWarning, match="stopped being finite"):
        result = jaxppo.sweep(config, {"learning_rate": [1e30, 0.03]})
    assert [(member.finished, member.steps) for member in result] == [(False, 0), (True, 256)]
    assert "1 unfinished" in str(result)
    assert result[1].history["episode/return"][-1] > 0.8  # Chance gives 0.5.


def test_a_callback_that_raises_leaves_its_member_saved():
    config = tiny(callbacks=[lambda progress: {1: None}[progress.iteration]], run_dir="sweep")
    with pytest.raises(KeyError):
        jaxppo.sweep(config, {"seed": [0, 1]})
    assert jaxppo.load("sweep/seed=0", 2).variables.stats.samples == 2 * 64


def test_host_envs_and_other_kinds_of_config_run_in_turn():
    result = jaxppo.sweep(tiny(env=HostCounter, total_steps=64), {"seed": [3, 4]})
    assert_same_run(result[1], alone(result[1]), tolerance=0)
    other = jaxppo.sweep(OtherKind(quiet=True), {"length": [2, 5]})
    assert [row.mean for row in other.summary()] == [2, 5]


@pytest.mark.four_cpus
def test_the_command_groups_members_by_program_and_prints_a_summary(capsys):
    Path("sweep.toml").write_text(
        'env = "CartPole-v1"\nnum_envs = 2\nrollout_steps = 32\ntotal_steps = 64\n'
        "[grid]\nnetwork.hidden = [[2], [3]]\n"
    )
    assert main(["sweep", "sweep.toml", "--grid", "seed=1..2", "--run-dir", "out"]) == 0
    printed = capsys.readouterr().out
    # Two envs cannot be shared among the four devices, but whole members can.
    assert printed.count("2 x cpu, 2 members at a time") == 2
    summary = json.loads(Path("out/summary.json").read_text())
    for width, row, line in zip((2, 3), summary["rows"], printed.splitlines()[-2:], strict=True):
        assert line.split()[:3] == [f"[{width}]", "2", f"{row['mean']:#.4g}"]
        agent = jaxppo.load(Path("out", next(iter(row["scores"]))))
        assert agent.params["critic"]["head"]["kernel"].shape == (1, width)


@pytest.mark.parametrize(
    ("limit", "value", "width"), [("_CPU_BYTES", 1, 1), ("_open_file_limit", lambda: 24, 6)]
)
def test_memory_and_open_files_bound_a_chunk(limit, value, width, monkeypatch):
    monkeypatch.setattr(stack, limit, value)
    widths = []

    def stop(self, _):
        widths.append(self.width)
        raise InterruptedError

    monkeypatch.setattr(stack.Stack, "load", stop)
    with pytest.raises(InterruptedError):
        jaxppo.sweep(tiny(env=Counter(), run_dir="sweep"), {"seed": range(256)}, folders=True)
    assert widths == [width]
    assert not Path("sweep/sweep.json").exists()


class Hollow(Counter):
    """Its state has an empty array, as MJX's have."""

    def reset(self, key):
        count, observation = super().reset(key)
        return (count, np.zeros((0, 3), np.float32)), observation

    def step(self, state, action, key):
        step = super().step(state[0], action, key)
        return step._replace(state=(step.state, state[1]))


def test_a_state_with_an_empty_array_spreads_over_devices():
    config = tiny(env=Hollow(), devices=2, desired_kl=0.01, run_dir="sweep")
    for steps in (128, 256):
        members = jaxppo.sweep(config.replace(total_steps=steps), {"seed": [0, 1]}, folders=False)
    assert [x.iterations for x in members] == [4, 4]
    # The rate that the KL has steered comes through the pack, and then through the folder.
    resumed, whole = (
        jaxppo.sweep(config.replace(total_steps=320, run_dir=x), {"seed": [0, 1]}, folders=True)
        for x in ("sweep", "whole")
    )
    assert_same_run(resumed[1], whole[1], tolerance=0)
