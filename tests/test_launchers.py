"""Which GPUs a task and its env workers get. Nothing here connects, or looks for a cluster."""

import contextlib
import os
from unittest import mock

import gymnasium
import jax
import pytest
from jax._src import distributed

from jaxppo._devices import processes
from jaxppo._python_envs.worker_pool import WorkerPool

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def slurm(layout, tasks, hosts, host=0, rank=0, **others):
    return {
        "SLURM_STEP_TASKS_PER_NODE": layout,
        "SLURM_NTASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(hosts),
        "SLURM_NODEID": str(host),
        "SLURM_LOCALID": str(rank),
    } | others


def open_mpi(tasks, rank=0):
    return {"OMPI_COMM_WORLD_LOCAL_SIZE": str(tasks), "OMPI_COMM_WORLD_LOCAL_RANK": str(rank)}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm("1(x2)", 2, 2, host=1, **EIGHT), [*range(8)]),
        (slurm("1(x2)", 2, 2), []),
        (open_mpi(1), []),
        (slurm("8(x2)", 16, 2, rank=5, **EIGHT), [5]),
        (slurm("8(x2)", 16, 2, rank=5, SLURM_GPUS_PER_TASK="1", **EIGHT), [5]),
        (slurm("8(x2)", 16, 2, rank=5, CUDA_VISIBLE_DEVICES="5"), [0]),
        (slurm("2", 2, 1, rank=1, CUDA_VISIBLE_DEVICES="2,3", SLURM_GPUS_PER_TASK="a:2"), [0, 1]),
        (slurm("4(x2),2", 10, 3, host=2, rank=1, CUDA_VISIBLE_DEVICES="0,1,2,3"), [2, 3]),
        (slurm("1(x2)", 2, 2, **EIGHT) | open_mpi(8, rank=3), [3]),  # mpirun inside a Slurm job.
        (open_mpi(8, rank=3), None),
        (open_mpi(1) | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
        (EIGHT, None),
    ],
)
def test_tasks_share_out_all_of_their_hosts_gpus(environment, expected):
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        mock.patch("jax.distributed.initialize") as initialize,
        mock.patch.object(jax.config, "update"),
    ):
        processes.connect("auto", None, None)
    assert initialize.call_args.kwargs["local_device_ids"] == expected


@pytest.mark.parametrize(("ids", "hides"), [([], False), ([0], True)])
def test_jax_hides_no_gpu_for_an_empty_list(ids, hides):
    with (
        mock.patch.object(distributed, "_jax"),
        mock.patch.object(distributed, "clusters"),
        mock.patch.object(distributed.config, "update") as update,
    ):
        distributed.State().initialize("127.0.0.1:1", 2, 1, ids, "deactivate")
    assert (mock.call("jax_cuda_visible_devices", "0") in update.call_args_list) == hides
    assert update.called == hides


def test_a_worker_keeps_jax_off_the_gpu_and_leaves_egl_its_card(monkeypatch):
    def make():
        import jax

        env = gymnasium.make("CartPole-v1")
        env.action_space.seen = jax.config.jax_platforms, dict(os.environ)
        return env

    rendering = {"CUDA_VISIBLE_DEVICES": "3", "MUJOCO_GL": "egl", "MUJOCO_EGL_DEVICE_ID": "3"}
    for name, value in (rendering | {"JAX_PLATFORMS": "cuda"}).items():
        monkeypatch.setenv(name, value)
    with contextlib.closing(WorkerPool(make, count=1, workers=1)) as pool:
        platforms, environment = pool.action_space.seen
    assert platforms == "cpu"
    assert rendering.items() <= environment.items()
