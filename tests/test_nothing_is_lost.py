"""Seeded sequences of all that a user does with a folder, among their own files and odd names.

A kill is a copy of the folder, taken just before one of the renames and deletions of a call.
"""

import contextlib
import copy
import functools
import random
import re
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from folders import ODD_NAMES, contents, put
from probes import Counter, assert_trees_close, tiny
from tiny_models import load, write_model

import jaxppo
from jaxppo._store.folder import RunFolder
from jaxppo._tools.sweeps import stack
from jaxppo._tools.sweeps.folder import SweepFolder
from jaxppo.lm.data import Tokenizer
from jaxppo.lm.models.export import save_pretrained
from jaxppo.run import training
from jaxppo.run.start import Starter

LONGEST = 12
ACTIONS = ("train", "stop", "kill", "resume", "extend", "sweep", "export", "copy", "load", "litter")
PLACES = (
    *("run.tmp", "config.json", "curves.png", "tensorboard/notes", "export/README.md"),
    *("checkpoints/a.draft", "checkpoints/latest/9.draft.txt", "checkpoints/latest/2024/plan"),
    *("checkpoints/best/99", "sweep/sweep.tmp", "sweep/seed=1/run.tmp"),
)
CONFIG = tiny(env=Counter(), checkpoint_every=2, total_steps=64 * LONGEST)


def _with_shapes(task):
    starter = Starter(task)
    assert starter.state_shapes  # Cached, so that its copies have them.
    return starter


@pytest.fixture(scope="module", autouse=True)
def compiled_once():
    """Every run here has the same program, and tracing it again would take most of the time."""

    def once(make, key=lambda *_: None):
        made = {}

        def cached(*arguments):
            if key(*arguments) not in made:
                made[key(*arguments)] = make(*arguments)
            return made[key(*arguments)]

        return cached

    def for_task(task):
        starter = copy.copy(first_starter(task))
        starter.task = task
        return starter

    first_starter = once(_with_shapes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "Starter", for_task)
        patch.setattr(training, "check_fits", once(training.check_fits))
        patch.setattr(stack.worker_count, "cores", lambda: 1)
        patch.setattr(stack.Stack, "_compile", once(stack.Stack._compile, lambda x, _: x.width))
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, compiled_once):
    """The weights after each iteration, and the history."""
    weights = {}
    remember = [lambda progress: weights.update({progress.iteration: progress.agent.params})]
    config = CONFIG.replace(run_dir=tmp_path_factory.mktemp("whole"), checkpoint_every=None)
    return weights, jaxppo.train(config.replace(callbacks=remember)).history


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    source = write_model(tmp_path_factory.mktemp("model"), "llama", num_hidden_layers=1)
    return source, *load(source)


class User:
    def __init__(self, seed, unbroken, language_model):
        self.random = random.Random(seed)
        self.weights, self.history = unbroken
        self.model = Tokenizer(language_model[0]), *language_model[1:]
        self.names = iter(self.random.sample(ODD_NAMES, len(ODD_NAMES)) * 3)
        self.folder = Path(next(self.names), next(self.names))
        self.budget, self.saved = 3, 0
        self.members, self.own, self.left_behind = {}, {}, {}
        self.exported = False
        self.write("run.tmp")
        self.write(next(self.names))

    def write(self, name):
        self.own[name] = f"{name!a} {self.random.random()}"
        put(self.folder / name, self.own[name])

    def litter(self):
        inside = [f"checkpoints/latest/{self.saved}/{name}" for name in ("why", "weights/notes")]
        choices = [*PLACES, *inside] if self.saved else [x for x in PLACES if "checkp" not in x]
        for name in self.random.sample(choices, 4):
            self.write(name)

    def call(self, **fields):
        config = CONFIG.replace(run_dir=self.folder, total_steps=64 * self.budget, **fields)
        return jaxppo.train(config)

    def train(self):
        history = self.call().history
        self.saved = self.budget
        for name in ("iteration", "loss/total"):
            np.testing.assert_array_equal(history[name], self.history[name][: self.budget])

    resume = train

    def extend(self):
        self.budget = min(self.budget + 2, LONGEST)

    def stop(self):
        def exit_():
            raise SystemExit

        way = self.random.choice([lambda: True, exit_, lambda: signal.raise_signal(signal.SIGINT)])
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            self.call(callbacks=[lambda _: way()])
        self.saved = min(self.saved + 1, self.budget)

    def kill(self):
        self.extend()
        work = self.random.choice([self.call, self.call, self.run_sweep, self.run_export])
        moments, remains = [], Path(f"killed {self.random.random()}")

        def watched(operation, *arguments, **options):
            if not moments or moments[-1] != "copying":
                moments.append("copying")
                if self.random.random() < 1 / len(moments):  # Each moment is as likely.
                    shutil.rmtree(remains, ignore_errors=True)
                    shutil.copytree(self.folder, remains, symlinks=True)
                moments[-1] = "passed"
            return operation(*arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                operation = functools.partial(watched, getattr(Path, name))
                patch.setattr(Path, name, lambda *x, _do=operation, **options: _do(*x, **options))
            work()
        if moments:
            place = self.folder.resolve()
            shutil.rmtree(place)
            remains.rename(place)
        now = max(RunFolder(self.folder).latest.iterations(), default=0)
        assert now >= self.saved
        self.saved = now

    def run_sweep(self):
        seeds = self.random.sample(range(3), 2)
        config = CONFIG.replace(run_dir=self.folder / "sweep", total_steps=64 * self.budget)
        return jaxppo.sweep(config, {"seed": seeds})

    def sweep(self):
        for member in self.run_sweep():
            assert member.history["iteration"].tolist() == list(range(1, self.budget + 1))
            self.members[member.run_dir.name] = member.iterations

    def run_export(self):
        dtype = self.random.choice(["float32", "bfloat16"])
        return save_pretrained(self.folder / "export", *self.model, dtype=dtype)

    def export(self):
        self.run_export()
        self.exported = True
        if "config.json" in self.own:
            with pytest.raises(FileExistsError):
                save_pretrained(self.folder, *self.model)

    def copy(self):
        copy = Path(f"{len(self.left_behind)}", next(self.names))
        shutil.copytree(self.folder, copy)
        self.left_behind[self.folder] = contents(self.folder)
        self.folder = copy
        if self.random.random() < 0.5:
            self.folder = copy.with_name("link")
            self.folder.symlink_to(copy.name)

    def load(self):
        if self.saved:
            assert_trees_close(jaxppo.load(self.folder).params, self.weights[self.saved])
            best = RunFolder(self.folder).best.iterations()[-1]
            assert_trees_close(jaxppo.load(self.folder, "best").params, self.weights[best])

    def check(self):
        for name, text in self.own.items():
            # A kill may catch a checkpoint as it is taken apart. The next save puts the rest back.
            retired = re.sub(r"(latest/\d+)/", r"\1.draft-old/", name)
            (path,) = filter(Path.exists, {self.folder / name, self.folder / retired})
            assert path.read_text() == text
        assert max(RunFolder(self.folder).latest.iterations(), default=0) == self.saved
        for name, iterations in self.members.items():
            assert self.folder / "sweep" / name in SweepFolder(self.folder / "sweep").members()
            assert RunFolder(self.folder / "sweep" / name).latest.newest(whole=True) >= iterations
        if self.exported:
            exported = load(shutil.copytree(self.folder / "export", "plain", dirs_exist_ok=True))
            assert jax.tree.structure(exported[1]) == jax.tree.structure(self.model[2])


@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_loses_anything(seed, unbroken, language_model):
    user = User(seed, unbroken, language_model)
    actions = [*ACTIONS, *user.random.choices(("kill", "litter", "stop", "copy"), k=3)]
    user.random.shuffle(actions)
    for action in [*actions, "resume", "load"]:
        print(action)
        getattr(user, action)()
        user.check()
    assert {folder: contents(folder) for folder in user.left_behind} == user.left_behind
