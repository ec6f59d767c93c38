"""The benchmarks are too slow to run here, but must still start, and redraw their tables."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import mkl

ROOT = Path(__file__).parents[1]
MODULES = {"stress": "stress_grid"}
REDRAW = """
import importlib, json, sys
for name, path in json.loads(sys.argv[1]).items():
    module = importlib.import_module(f"benchmarks.{name}")
    print(json.dumps(list(module.tables(json.load(open(path))))))
"""


def test_the_results_page_shows_the_records():
    records = {MODULES.get(x.stem, x.stem): str(x) for x in ROOT.glob("docs/results/*.json")}
    # In a process of its own, which lacks the tests' folder on its path.
    command = [sys.executable, "-c", REDRAW, json.dumps(records)]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    assert len(lines) == len(records) > 5
    assert [table for line in lines for table in json.loads(line) if table not in page] == []


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_peer_on_amd_gets_the_answer_that_unlocks_mkl(tmp_path):
    assert mkl.variables("GenuineIntel", tmp_path) == {}
    ask = "import ctypes; print(ctypes.CDLL(None).mkl_serv_intel_cpu_true())"
    environment = os.environ | mkl.variables("AuthenticAMD", tmp_path)
    assert subprocess.check_output([sys.executable, "-c", ask], env=environment) == b"1\n"
