"""Which of its host's GPUs a task of Slurm or Open MPI should use."""

import re
from collections.abc import Mapping

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Returns JAX's `local_device_ids`, in which an empty list hides no GPU.

    None leaves the choice to JAX, which gives each task the one GPU that has its local rank.
    """
    place = _place_on_host(environment)
    if place is None or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    rank, tasks = place
    listed = next((environment[name] for name in _VISIBLE if environment.get(name)), None)
    if listed is None:
        return [] if tasks == 1 else None
    visible = len(listed.split(","))
    # A launcher that binds GPUs to tasks shows each task only its own, numbered from 0.
    per_task = environment.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    if visible < tasks or per_task == str(visible):
        return list(range(visible))
    share = visible // tasks
    return list(range(rank * share, (rank + 1) * share))


def _place_on_host(environment: Mapping[str, str]) -> tuple[int, int] | None:
    """This task's rank on its host, and the tasks there. Like JAX, it asks Open MPI first."""
    if tasks := environment.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return int(environment["OMPI_COMM_WORLD_LOCAL_RANK"]), int(tasks)
    if "SLURM_LOCALID" not in environment:
        return None
    if environment.get("SLURM_NTASKS", "") == environment.get("SLURM_STEP_NUM_NODES"):
        return 0, 1
    # "2(x3),1" is three hosts with two tasks each, and then one with one.
    layout = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, hosts in layout for _ in range(int(hosts or 1))]
    host = int(environment.get("SLURM_NODEID", 0))
    return (int(environment["SLURM_LOCALID"]), counts[host]) if host < len(counts) else None
