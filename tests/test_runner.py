import json
import os
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from probes import Counter, assert_trees_close, differ, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxppo
from jaxppo._store import checksums


def curve(run_dir, tag="loss/total"):
    events = EventAccumulator(str(Path(run_dir, "tensorboard"))).Reload()
    return {event.step: event.value for event in events.Scalars(tag)}, len(events.Scalars(tag))


def stop_at(iteration):
    return [lambda progress: progress.iteration == iteration]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Tests that change its folder copy it first."""
    return jaxppo.train(tiny(run_dir=tmp_path_factory.mktemp("finished")))


def test_the_run_does_what_its_plan_says(capsys):
    result = jaxppo.train(tiny(total_steps=300, quiet=False))
    printed = capsys.readouterr().out
    assert "320 steps, 5 iterations, 10 epochs, 20 gradient steps" in printed
    assert "built-in JAX env" in printed
    assert f"1 x {jax.devices()[0].device_kind}" in printed
    assert "\x1b" not in printed
    assert (result.steps, result.iterations) == (320, 5)
    assert result.history["steps"].tolist() == [64, 128, 192, 256, 320]
    assert result.history["update/gradient_steps"].sum() == 20
    assert result.run_dir.parent == Path("runs")
    for name in ("loss/policy", "policy/kl", "value/explained_variance", "clamp/log_ratio"):
        assert list(curve(result.run_dir, name)[0].values()) == result.history[name].tolist()


def test_a_resumed_run_equals_an_unbroken_one_and_has_one_curve(finished):
    config = tiny(run_dir="run", checkpoint_every=2)
    assert jaxppo.train(config.replace(callbacks=stop_at(3))).iterations == 3
    shutil.rmtree("run/checkpoints/latest/3")  # As if killed before that save.
    with Path("run/metrics.jsonl").open("a") as log:
        log.write('{"steps": 2')
    resumed = jaxppo.train(config)
    assert_trees_close(resumed.agent.params, finished.agent.params)
    for name in ("steps", "loss/total", "episode/return"):
        np.testing.assert_array_equal(resumed.history[name], finished.history[name])
    assert curve("run") == curve(finished.run_dir)


def test_a_finished_run_is_returned_and_can_be_extended():
    config = tiny(env="gymnasium:CartPole-v1", run_dir=Path("run"))
    first, again = jaxppo.train(config), jaxppo.train(config)
    assert_trees_close(again.agent.params, first.agent.params)
    longer = jaxppo.train(config.replace(total_steps=384, devices=4))
    assert longer.history["iteration"].tolist() == [1, 2, 3, 4, 5, 6]
    assert differ(longer.agent.params, first.agent.params)


def test_step_counts_pass_two_to_the_31(finished):
    config = tiny(run_dir=shutil.copytree(finished.run_dir, "run"))
    notes = Path("run/checkpoints/latest/4/_CHECKPOINT_METADATA")
    stored = json.loads(notes.read_text())
    stored["custom_metadata"]["steps"] = 2**31 - 10
    notes.write_text(json.dumps(stored))
    checksums.write(notes.parent)
    result = jaxppo.train(config.replace(total_steps=384))
    assert result.steps == result.history["steps"][-1] == max(curve("run")[0]) == 2_147_483_766
    assert jaxppo.train(config).steps == 2_147_483_766


def test_other_settings_are_refused_and_the_run_is_unharmed(finished):
    config = tiny(run_dir=shutil.copytree(finished.run_dir, "run"))
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match=r"epochs was 2, and is now 1; seed was 0"):
        jaxppo.train(config.replace(epochs=1, seed=1))
    assert before == {path: path.read_bytes() for path in before}


def test_another_optimiser_state_is_refused():
    jaxppo.train(tiny(run_dir="run", optimizer=optax.sgd(0.1), total_steps=64))
    with pytest.raises(ValueError, match="does not fit: optimizer"):
        jaxppo.train(tiny(run_dir="run", optimizer=optax.adam(0.1), accept_changes=True))


def test_a_folder_with_someone_elses_logs_is_refused():
    Path("metrics.jsonl").write_text("precious")
    with pytest.raises(FileExistsError, match="another run_dir"):
        jaxppo.train(tiny(run_dir="."))
    assert Path("metrics.jsonl").read_text() == "precious"


def test_a_second_run_in_the_same_folder_is_refused():
    config = tiny(run_dir="run")
    with pytest.raises(RuntimeError, match="already training"):
        jaxppo.train(config.replace(callbacks=[lambda _: jaxppo.train(config)]))
    assert os.listdir("run/checkpoints/latest") == ["1"]


def test_ctrl_c_saves():
    def interrupt(progress):
        if progress.iteration == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        jaxppo.train(tiny(run_dir="run", callbacks=[interrupt]))
    assert os.listdir("run/checkpoints/latest") == ["2"]


def test_evaluation_keeps_the_best_weights():
    seen = {}

    def remember(progress):
        if "eval/return" in progress.metrics:
            seen[progress.iteration] = progress.metrics["eval/return"], progress.agent

    config = tiny(eval_every=2, eval_episodes=5, total_steps=7 * 64, learning_rate=0.03)
    result = jaxppo.train(config.replace(callbacks=[remember]))
    assert list(seen) == [2, 4, 6, 7]
    best = max(seen.values(), key=lambda entry: entry[0])[1]
    assert_trees_close(jaxppo.load(result.run_dir, "best").params, best.params)
    assert_trees_close(jaxppo.load(result.run_dir).params, seen[7][1].params)
    unevaluated = jaxppo.train(config.replace(eval_every=None, eval_episodes=10))
    assert_trees_close(unevaluated.agent.params, result.agent.params)


def test_evaluation_can_use_another_env():
    history = jaxppo.train(tiny(env=Counter(3), eval_env=Counter(7), eval_every=4)).history
    assert history["eval/return"][-1] == history["eval/final_count"][-1] == 7
    assert history["episode/final_count"][-1] == 3


def test_init_from_takes_weights_and_nothing_else(finished):
    config = tiny(init_from=finished.run_dir, learning_rate=0, seed=5, total_steps=64)
    result = jaxppo.train(config)
    assert result.steps == 64
    assert_trees_close(result.agent.params, finished.agent.params)
    assert result.agent._weights.stats.samples == 256 + 64
    with pytest.raises(ValueError, match=r"does not fit.*float32\[8\] there.*float32\[9\] here"):
        jaxppo.train(config.replace(network=jaxppo.networks.MLP((9,))))
