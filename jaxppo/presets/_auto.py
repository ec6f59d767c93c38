"""Settings for an env that has no preset. docs/results.md says which are measured, and how."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import jax
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv

from jaxppo._backends import backend
from jaxppo._config.fields import as_preset, check_names, chosen_by_preset
from jaxppo._devices import processes
from jaxppo._env_task import Config
from jaxppo._python_envs import PythonEnvs, leaves
from jaxppo._store.folder import RunFolder
from jaxppo.envs import EnvLike, RslRlEnvs, open_env
from jaxppo.networks import CNN, DQN_SMALLEST_SIDE, MLP, from_table, has_memory, image_axes
from jaxppo.presets._control import locomotion

_FOR_ALL = {"total_steps": 999_424, "num_envs": 16, "anneal_learning_rate": True}
# With layer normalisation, these policies often stopped exploring before they found a rare reward.
_FOR_DISCRETE = {
    "network": MLP((128, 128), "silu"),
    "epochs": 8,
    "minibatches": 8,
    "learning_rate": 1e-3,
    "entropy_coef": 0.01,
}
_FOR_BOXES = {
    "network": MLP((128, 128), "silu", layer_norm=True),
    "epochs": 10,
    "minibatches": 16,
    "learning_rate": 5e-4,
}
# Full noise in many joints swamps each one's effect. With few, less noise often learns only to
# stand still.
_MOST_IN_A_SMALL_BOX = 4
_FOR_LARGE_BOXES = _FOR_BOXES | {"learning_rate": 1e-3, "initial_log_std": -1.0}
# The Atari settings of Schulman et al. 2017, with CleanRL's four epochs.
_FOR_SCREENS = {
    "total_steps": 9_998_336,
    "epochs": 4,
    "minibatches": 8,
    "learning_rate": 2.5e-4,
    "clip": 0.1,
    "network": CNN(),
    "shared_trunk": True,
}
# An accelerator takes about as long for a step of many compiled envs as for one of a few.
_FOR_ACCELERATORS = {"num_envs": 512, "rollout_steps": 32, "epochs": 4, "total_steps": 9_994_240}
_FEWEST_STEPS_IN_A_MINIBATCH = 32
_EVER_CHOSEN = {*_FOR_ALL, *_FOR_DISCRETE, *_FOR_LARGE_BOXES, *_FOR_SCREENS, *_FOR_ACCELERATORS}
_EVER_CHOSEN |= {"dtype"}


def auto(
    env: EnvLike, *, env_kwargs: Mapping[str, Any] = MappingProxyType({}), **fields: Any
) -> Config:
    """Returns a config for any env, chosen from its spaces, its kind and the device.

    It makes one copy of the env to look at, and closes it again. The choices act like those of any
    preset. They may improve in a later release, but a run in `run_dir` keeps those that it has.

    Args:
        env: as for `Config`.
        env_kwargs: arguments for making the env, which may change its spaces.
        fields: other fields of `Config`, which replace the choices.
    """
    check_names(Config, fields)
    processes.connect(*map(fields.get, ("coordinator", "num_processes", "process_id")))
    with open_env(env, 1, kwargs=Config(env=env, env_kwargs=env_kwargs).env_kwargs) as opened:
        # This starts JAX, which must know by now whether it shares a card with a simulator.
        devices = fields.get("devices") or jax.device_count()
        chosen = _for_spaces(opened.observation_space, opened.action_space)
        if isinstance(opened, RslRlEnvs):
            chosen = _for_simulator(opened)
        elif isinstance(opened, PythonEnvs):
            chosen["workers"] = "auto"
        elif not backend.on_cpu() and not isinstance(chosen["network"], CNN):
            chosen |= _FOR_ACCELERATORS
            if backend.has_bfloat16():
                chosen["dtype"] = "bfloat16"
        chosen["num_envs"] = math.lcm(chosen["num_envs"], devices)
        is_batch = isinstance(env, VectorEnv) or isinstance(opened, RslRlEnvs)
        if is_batch or (isinstance(opened, PythonEnvs) and _copies(opened) > 1):
            chosen["num_envs"] = _copies(opened) * processes.count()
    chosen |= {name: fields[name] for name in ("num_envs", "rollout_steps") if fields.get(name)}
    most, chosen["minibatches"] = chosen["minibatches"], 1  # One fits any rollout.
    networks = {x: fields[x] for x in ("network", "critic_network", "init_from") if x in fields}
    rollout = as_preset(Config(env="", **chosen)).replace(**networks)
    chosen["minibatches"] = _fitting_minibatches(rollout, devices, most)
    preset = as_preset(Config(env="", **chosen | _kept_by_run(fields.get("run_dir"), chosen)))
    return preset.replace(env=env, env_kwargs=env_kwargs, **fields)


def _fitting_minibatches(rollout: Config, devices: int, most: int) -> int:
    """Returns the most minibatches that divide each device's rollout, and are not tiny."""
    rows, steps = rollout.num_envs or 1, rollout.rollout_steps
    items = rows if has_memory(rollout) else rows * steps
    most = min(most, rows * steps // _FEWEST_STEPS_IN_A_MINIBATCH)
    return max((n for n in range(1, most + 1) if items % (n * devices) == 0), default=1)


def _copies(envs: Any) -> int:
    """Returns how many copies were opened. A vector env brings its own number."""
    return envs.count // envs.num_agents


def _kept_by_run(run_dir: Any, chosen: Iterable[str]) -> dict[str, Any]:
    """Returns the choices that a stored run began with. `train` reports a damaged record."""
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        stored = RunFolder(run_dir).read()["config"]
        names = _EVER_CHOSEN.union(chosen) - {"workers"}
        plain = {x: stored[x] for x in names if not isinstance(stored[x], dict)}
        if not plain["total_steps"]:  # Imitation alone, which comes in the fields.
            del plain["total_steps"]
        if stored["network"].get("type") in ("MLP", "CNN"):  # Any other comes in the fields.
            plain["network"] = from_table(stored["network"])
        return plain
    return {}


def _for_simulator(envs: RslRlEnvs) -> dict[str, Any]:
    """Returns `locomotion`, with as many iterations for this number of envs."""
    chosen = chosen_by_preset(as_preset(locomotion)) | {"minibatches": locomotion.minibatches}
    del chosen["env"]
    steps = locomotion.rollout_steps * envs.count * processes.count()
    chosen["total_steps"] = locomotion.planned_iterations * steps
    limit = int(envs.max_episode_length.max()) if envs.has_clock else 0
    # A limit that the run never reaches stands for none.
    chosen["stagger_steps"] = limit if limit <= locomotion.total_steps // locomotion._rows else 0
    return chosen


def _for_spaces(observation_space: Any, action_space: Any) -> dict[str, Any]:
    chosen: dict[str, Any] = _FOR_ALL | _for_actions(action_space)
    return chosen | _FOR_SCREENS if any(map(_is_screen, leaves(observation_space))) else chosen


def _for_actions(space: Any) -> dict[str, Any]:
    size = sum(math.prod(leaf.shape) for leaf in leaves(space) if isinstance(leaf, Box))
    if not size:
        return _FOR_DISCRETE
    return _FOR_BOXES if size <= _MOST_IN_A_SMALL_BOX else _FOR_LARGE_BOXES


def _is_screen(leaf: Any) -> bool:
    """Returns whether it is a large image. A board or a small grid needs no deep network."""
    axes = image_axes(leaf) if isinstance(leaf, Box) else None
    return bool(axes) and min(leaf.shape[axis] for axis in axes or ()) >= DQN_SMALLEST_SIDE
