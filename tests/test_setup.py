"""What conftest.py does where JAX has a GPU's plugin, and one device."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parent
ON_ONE_CARD = """
import os, jax, pytest
from jaxppo._devices import sharding

def test_settings():
    assert not jax.config.jax_platforms and "JAX_PLATFORMS" not in os.environ
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert jax.config.jax_default_matmul_precision == "highest"
    assert os.environ["JAX_DEFAULT_MATMUL_PRECISION"] == "highest"
    assert os.environ["XLA_FLAGS"] == "--xla_gpu_deterministic_ops=true"

def test_two_devices():
    sharding.make_mesh(2)

@pytest.mark.four_cpus
def test_about_the_cpu():
    assert False

def test_another_error():
    sharding.make_mesh(1, 3)
"""


def test_a_card_is_shared_and_what_it_cannot_run_is_skipped_with_a_reason():
    Path("jax_plugins").mkdir()
    Path("test_card.py").write_text(ON_ONE_CARD)
    environment = {name: x for name, x in os.environ.items() if name[:4] not in ("JAX_", "XLA_")}
    environment |= {
        "PYTHONPATH": os.pathsep.join(map(str, (Path.cwd(), TESTS, TESTS.parent))),
        "JAX_NUM_CPU_DEVICES": "1",
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
    }
    command = [sys.executable, "-m", "pytest", "-p", "conftest", "-rfs", "test_card.py"]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 2 skipped" in printed, printed
    assert "FAILED test_card.py::test_another_error" in printed
    assert "devices is 2, but JAX sees 1" in printed
    assert "needs four CPU devices" in printed
