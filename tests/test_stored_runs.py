import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from stored_runs import FOLDER, KINDS, Own, archive_for, behaviour, train

import jaxppo
from jaxppo._store.folder import FORMAT_VERSION, RunFolder
from jaxppo.dialogue._town import town

ARCHIVES = sorted(FOLDER.glob("*/*.zip"))


def test_each_kind_of_run_is_stored_and_so_is_each_format():
    assert {path.stem for path in ARCHIVES} == set(KINDS)
    formats = {f"format-{version + 1}" for version in range(FORMAT_VERSION)}
    assert {path.parent.name for path in ARCHIVES} == formats


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_run_opens_and_resumes(archive):
    shutil.unpack_archive(archive)
    kind, expected = archive.stem, json.loads(Path("expected.json").read_text())
    needs = {"model": "model"} if Path("model").exists() else {}
    needs |= {"network": Own()} if kind == "recurrent" else {}
    RunFolder(expected["folder"])  # That unpacks a sweep's member. The other resumes from its pack.
    for checkpoint in Path(expected["folder"], "checkpoints").iterdir():
        which = 1 if checkpoint.name == "kept" else checkpoint.name
        agent = jaxppo.load(expected["folder"], which, **needs)
        if checkpoint.name == "latest":
            np.testing.assert_allclose(behaviour(agent), expected["behaviour"], atol=1e-4)
    if kind == "saved":
        np.testing.assert_allclose(behaviour(jaxppo.load("agent")), expected["saved"], atol=1e-4)

    stored = Path(expected["folder"], "metrics.jsonl").read_text()
    resumed = train(kind, 3)
    assert archive_for(kind, resumed).exists(), "Store this kind in the format that it now has."
    assert Path(expected["folder"], "metrics.jsonl").read_text().startswith(stored)
    assert resumed.history["iteration"].tolist() == [1, 2, 3]
    assert resumed.history["loss/total"][:2].tolist() == expected["losses"]
    assert resumed.history["update/gradient_steps"][-1] > 0
    if kind == "methods":
        assert resumed.history["tracking/seen"].tolist() == [0.5, 2.5, 4.5]
        assert resumed.history["gravity"].tolist() == [5, 5, 5]
    # One more iteration moves the stored weights, and not far.
    *_, before, after = resumed.history["update/weight_norm"]
    assert before != after == pytest.approx(before, rel=0.1)


def test_the_generated_town_is_the_one_that_stored_runs_trained_in():
    digest = hashlib.sha256(json.dumps(town(), sort_keys=True).encode()).hexdigest()
    assert digest[:16] == "935f4ba6d1558c47"
