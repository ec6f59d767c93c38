"""Members that are saved together keep the promises of those with folders of their own."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from flax.serialization import msgpack_restore
from folders import contents, put
from probes import Counter, assert_same_run, assert_trees_close, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxppo
from jaxppo._store.folder import RunFolder
from jaxppo._store.packs import Packs
from jaxppo._tools.plots.curves import find_groups
from jaxppo._tools.sweeps import launch, stack
from jaxppo._utils import files
from jaxppo.cli import main
from jaxppo.run import PackedRuns, pack_start, unpacking
from jaxppo.run.health import Health

CONFIG = tiny(run_dir="sweep", max_grad_norm=None, target_kl=None, checkpoint_every=1)
GRID = {"learning_rate": [0.001, 0.02], "seed": range(4)}
NAME = "learning_rate=0.02,seed=1"


@pytest.fixture(scope="module", autouse=True)
def compiled_once():
    """Every sweep here has the same programs, and tracing them would take most of the time."""
    programs, compile_stack, shared = {}, stack.Stack._compile, pack_start.programs.Shared

    def once(key, make):
        return programs.get(key) or programs.setdefault(key, make())

    def starter(self, *arguments, make=pack_start.PackStarter.__init__):
        make(self, *arguments)
        self._one, self._many = once(shared, lambda: (self._one, self._many))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stack.worker_count, "cores", lambda: 2)
        patch.setattr(stack.program_bytes, "program_bytes", None)  # Each call has a chunk_size.
        patch.setattr(pack_start.PackStarter, "__init__", starter)
        patch.setattr(
            stack.Stack, "_compile", lambda x, f: once(x.width, lambda: compile_stack(x, f))
        )
        yield


def sweep(grid=GRID, folders=False, **fields):
    return jaxppo.sweep(CONFIG.replace(**fields), grid, chunk_size=4, folders=folders)


def with_folders(folder="sweep"):
    return sorted(path.name for path in Path(folder).glob("*=*"))


def stored(member, which="latest"):
    """The arrays and notes of its newest checkpoint, apart from the time that it took."""
    saved = RunFolder(member.run_dir).checkpoints(which)
    checkpoint = saved.at(saved.newest())
    parts = [msgpack_restore(x.read_bytes()) for x in checkpoint.path.glob("*.msgpack")]
    arrays = {name: (x.dtype, x.shape, x.tobytes()) for part in parts for name, x in part.items()}
    return checkpoint.path.name, arrays, checkpoint.notes() | {"seconds": None}


def assert_same_sweep(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert (a.values, a.steps, a.final_return) == (b.values, b.steps, b.final_return)
        assert list(a.history) == list(b.history)
        for name in (name for name in b.history if not name.startswith("time/")):
            np.testing.assert_array_equal(a.history[name], b.history[name], name, strict=True)
        assert stored(a) == stored(b)


@pytest.fixture(scope="module")
def ordinary(tmp_path_factory, compiled_once):
    return sweep(folders=True, run_dir=tmp_path_factory.mktemp("ordinary"))


@pytest.fixture(scope="module")
def halfway(tmp_path_factory, compiled_once):
    return sweep(total_steps=128, run_dir=tmp_path_factory.mktemp("halfway")).run_dir


@pytest.fixture
def copied(halfway):
    shutil.copytree(halfway, "sweep")


def test_a_large_sweep_makes_no_folders_and_gives_what_a_small_one_does(ordinary, monkeypatch):
    monkeypatch.setattr(launch, "_MOST_WITH_FOLDERS", 7)
    result = sweep(folders=None)
    assert sorted(map(len, find_groups(["sweep"]).values())) == [4, 4]
    assert str(result) == str(ordinary)
    assert with_folders() == []
    assert len(os.listdir("sweep/packs")) == 4  # The last two of each chunk.

    assert_same_sweep(result, ordinary)
    ours, theirs = (RunFolder(x[5].run_dir) for x in (result, ordinary))
    records = [x.read() for x in (ours, theirs)]
    assert records[0]["config"]["run_dir"] == f"sweep/{NAME}"
    for record in records:
        del record["config"]["run_dir"], record["salt"], record["declared"]["env_kwargs.names"]
    assert records[0] == records[1]
    assert [stored(x, "best") for x in result] == [stored(x, "best") for x in ordinary]
    rows = [json.loads(line) for line in ours.metrics.read_text().splitlines()]
    assert [(row["iteration"], row["steps"]) for row in rows] == [(n, 64 * n) for n in (1, 2, 3, 4)]
    events = EventAccumulator(str(ours.tensorboard)).Reload().Scalars("loss/total")
    assert [x.value for x in events] == ordinary[5].history["loss/total"].tolist()


def test_a_grid_grows_and_trains_on_around_members_that_have_left_their_packs(copied, ordinary):
    alone = CONFIG.replace(learning_rate=0.02, seed=1, total_steps=192, run_dir=f"sweep/{NAME}")
    assert jaxppo.train(alone).iterations == 3
    sweep({"seed": [5, 3], "learning_rate": [0.02, 0.001]}, total_steps=192)
    result = sweep(folders=None)
    assert with_folders() == [NAME]
    assert_same_run(result[5], ordinary[5])
    assert_same_sweep(*([x for x in each if x is not each[5]] for each in (result, ordinary)))
    assert len(json.loads(Path("sweep/sweep.json").read_text())["members"]) == 10


def test_all_get_folders_on_request_and_other_settings_are_refused(copied):
    with pytest.raises(ValueError, match="other settings: epochs"):
        sweep(epochs=1)
    with pytest.raises(ValueError, match=r"clip was 0\.2"):  # They have no iterations left.
        sweep(clip=0.1, total_steps=128)
    assert len(with_folders()) == 1
    sweep(total_steps=128, folders=True)
    assert len(list(Path("sweep").glob("*/tensorboard/events.*"))) == 8


def test_a_changed_coefficient_is_taken_and_noted(copied):
    member = sweep(clip=0.125, total_steps=192)[0]
    np.testing.assert_allclose(member.history["coefficient/clip"], [0.2, 0.2, 0.125])
    assert RunFolder(member.run_dir).read()["changes"][0]["iteration"] == 2


def test_many_may_open_a_member_at_once_and_a_users_files_stay(copied):
    with ThreadPoolExecutor(4) as threads:
        folders = list(threads.map(RunFolder, [f"sweep/{NAME}"] * 4))
    assert [x.latest.newest(whole=True) for x in folders] == [2] * 4
    assert sorted(os.listdir("sweep")) == sorted(
        [".lock", ".packs.lock", NAME, "packs", "summary.json", "sweep.json"]
    )
    put("sweep/learning_rate=0.02,seed=2/notes")
    assert main(["export", "sweep/learning_rate=0.02,seed=2", "policy.onnx"]) == 0
    assert Path("sweep/learning_rate=0.02,seed=2/notes").read_text() == "mine"


def test_a_member_loads_where_nothing_can_be_written(copied, monkeypatch):
    def refuse(path, *arguments, make=os.open, **options):
        if "sweep" in Path(path).parts and arguments[0] & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, "Read-only file system")
        return make(path, *arguments, **options)

    before = contents("sweep")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)  # Permissions would not stop root.
        agent = jaxppo.load(f"sweep/{NAME}")
        assert len(find_groups([f"sweep/{NAME}"])) == 1
    assert contents("sweep") == before
    assert_trees_close(agent.params, jaxppo.load(f"sweep/{NAME}").params, 0)


def test_a_resume_reads_one_member_for_the_defaults_that_all_began_with(copied, monkeypatch):
    written, write = [], unpacking._write
    monkeypatch.setattr(
        unpacking, "_write", lambda x, y: [written.append(x.listing.name), write(x, y)]
    )
    sweep(GRID | {"seed": [9, 0, 1, 2]}, total_steps=128)
    assert written == ["learning_rate=0.001,seed=0"]


def test_a_member_that_begins_in_a_folder_shares_the_packs_salt(copied):
    salt = RunFolder("sweep/learning_rate=0.02,seed=9").new_salt()
    assert salt == RunFolder(f"sweep/{NAME}").read()["salt"]


def test_a_folder_that_a_newer_copy_of_the_packs_has_overtaken_warns(copied):
    shutil.copytree("sweep", "copy")
    old = jaxppo.load(f"copy/{NAME}").params
    new = sweep()[5].agent.params
    shutil.copytree("sweep/packs", "copy/packs", dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="at iteration 2, but .* at iteration 4") as caught:
        assert_trees_close(jaxppo.load(f"copy/{NAME}").params, old, 0)
    assert caught[0].filename == __file__
    shutil.rmtree(f"copy/{NAME}")
    assert_trees_close(jaxppo.load(f"copy/{NAME}").params, new, 0)


def test_a_member_that_is_read_while_it_trains_does_not_fall_behind(copied, ordinary, monkeypatch):
    seen, save = [], Packs.save

    def look(*arguments):
        save(*arguments)
        folder = RunFolder(f"sweep/{NAME}")
        seen.append(folder.latest.newest())
        with pytest.raises(RuntimeError, match="still training"):
            folder.locked()

    monkeypatch.setattr(Packs, "save", look)
    result = sweep()
    assert (seen, with_folders()) == ([2, 2, 3, 4], [])
    assert_same_sweep(result, ordinary)


@pytest.mark.parametrize("place", [5, -5], ids=["header", "member"])
def test_damage_costs_only_what_came_after_the_pack_before(place, copied, ordinary):
    data = bytearray((path := Path("sweep/packs/4.pack")).read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    with pytest.warns(jaxppo.TrainingWarning, match=r"damaged.* back to what came before"):
        assert_same_sweep(sweep(), ordinary)


def test_a_full_disk_and_ctrl_c_lose_nothing(copied, ordinary, monkeypatch):
    def fill(draft, target, move=files.move_into_place):
        if target.suffix == ".pack":
            raise OSError(errno.ENOSPC, "No space left on device")
        move(draft, target)

    def interrupt(*arguments, record=PackedRuns.record):
        signal.raise_signal(signal.SIGINT)
        return record(*arguments)

    before = contents("sweep/packs")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="earlier ones are unharmed"):
        patch.setattr(files, "move_into_place", fill)
        sweep()
    assert contents("sweep/packs") == before
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackedRuns, "record", interrupt)
        sweep(checkpoint_every=None)
    assert Packs(Path("sweep")).read("learning_rate=0.001,seed=0").iteration == 3
    assert_same_sweep(sweep(), ordinary)


KILLED = """
import os, sys, test_packs
from jaxppo._tools.sweeps import stack
stack.worker_count.cores = lambda: 2
def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("7.pack"):
        os.kill(os.getpid(), 9)
sys.addaudithook(kill)
test_packs.sweep()
"""


def test_a_sweep_that_is_killed_while_it_saves_resumes_exactly(ordinary):
    paths = os.pathsep.join(map(str, Path(__file__).parents[:2]))
    ended = subprocess.run([sys.executable, "-c", KILLED], env=os.environ | {"PYTHONPATH": paths})
    assert ended.returncode == -9
    assert Packs(Path("sweep")).read(NAME).iteration == 2
    assert_same_sweep(sweep(), ordinary)
    assert len(os.listdir("sweep/packs")) == 4  # The draft has gone too.


def test_a_member_that_diverges_keeps_its_last_finite_weights(copied, ordinary):
    grid = GRID | {"learning_rate": [1e30, 0.02], "seed": [0, 1]}
    with pytest.warns(jaxppo.TrainingWarning, match=r"seed=[01]: .* stopped being finite"):
        result = sweep(grid)
    assert [(x.finished, x.steps) for x in result] == [(False, 0)] * 2 + [(True, 256)] * 2
    assert_same_sweep(result[2:], ordinary[4:6])


def test_a_failed_check_leaves_its_member_at_the_iteration_before(halfway, ordinary, monkeypatch):
    def spoil(self, counts, advance=stack.Stack.advance):
        states, table = advance(self, counts)
        calls.append(counts)
        if len(calls) == 3:
            table.values[1, 0, table.names.index("update/weight_norm")] = np.nan
        return states, table

    calls = []
    monkeypatch.setattr(stack.Stack, "advance", spoil)
    with pytest.warns(jaxppo.TrainingWarning, match="seed=1: In iteration 3 the weights"):
        result = sweep()
    assert [x.iterations for x in result] == [4, 2, 4, 4, 4, 4, 4, 4]
    assert stored(result[1]) == stored(
        sweep(total_steps=128, run_dir=shutil.copytree(halfway, "a"))[1]
    )
    assert_same_sweep(sweep(), ordinary)


def test_evaluations_choose_the_best_and_one_that_was_cut_short_is_made_up_for(monkeypatch):
    def interrupt(*arguments, evaluate=PackedRuns._evaluate):
        if len(arguments[0]._log) == 4:
            raise KeyboardInterrupt
        evaluate(*arguments)

    grid, fields = GRID | {"seed": [0, 1]}, {"eval_every": 2, "eval_episodes": 2}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackedRuns, "_evaluate", interrupt)
        sweep(grid, **fields)
    result, expected = sweep(grid, **fields), sweep(grid, folders=True, run_dir="a", **fields)
    assert with_folders() == []
    assert np.isfinite(result[3].history["eval/return"]).tolist() == [False, True, False, True]
    assert_same_sweep(result, expected)
    assert [stored(x, "best") for x in result] == [stored(x, "best") for x in expected]


def test_members_start_from_a_packed_one(copied):
    grid = {"seed": range(4), "learning_rate": [0]}
    member = sweep(grid, init_from=f"sweep/{NAME}", total_steps=64, run_dir="next")[3]
    assert with_folders("next") == []
    assert_trees_close(member.agent.params, jaxppo.load(f"sweep/{NAME}").params, 0)


SOUND = {"update/weight_norm": 1, "update/throttle": 1, "rollout/reward_mean": 1}
SOUND |= {"rollout/reward_std": 0, "episode/count": 2, "episode/length": 9, "episode/return": 9}
SOUND |= {"nonfinite/reward": np.nan, "clamp/reward": np.nan, "rollout/empty_action_masks": 0}
SOUND |= {
    "suspect/value/not_finite/observation": -np.inf,
    "suspect/index/not_finite/observation": 0,
}
FAULTS = [
    {},
    {"update/weight_norm": np.inf},
    {"update/throttle": 0.01},
    {"nonfinite/reward": 1},
    {"clamp/reward": 1e9},
    {"rollout/empty_action_masks": 1},
    {"suspect/value/not_finite/observation": 0},
    {"rollout/reward_mean": 0},
    {"episode/count": 0},
    {"episode/length": 5},
    {"episode/length": 5, "rollout/reward_std": 1},
    {"episode/length": 5, "episode/return": 5, "rollout/reward_std": 1},
]


def test_the_screens_pick_out_just_the_members_that_their_checks_object_to():
    def row(iteration, fault):
        return SOUND | {"episode/length": iteration, "episode/return": iteration} | fault

    def objects(fault):
        health = Health(config, task)
        try:
            with warnings.catch_warnings(action="error"):
                for iteration in (1, 2, 3, 4):
                    health.check(iteration, row(iteration, fault))
        except (jaxppo.TrainingWarning, ValueError, RuntimeError):
            return True
        return False

    with (config := tiny(env=Counter())).build() as task:
        health, picked = Health(config, task), False
        for iteration in (1, 2, 3, 4):
            columns = {n: np.array([row(iteration, x)[n] for x in FAULTS], float) for n in SOUND}
            picked |= health.screen(iteration, columns)
        assert picked.tolist() == list(map(objects, FAULTS))
    assert picked.sum() == len(FAULTS) - 2
