"""`record_video`: records an agent's episodes."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxppo._devices.entry_point import entry_point
from jaxppo._env_task import (
    Agent,
    EvaluationSettings,
    Scores,
    check_same_spaces,
    grouping_of,
    score_on_host,
)
from jaxppo._python_envs import PolicyInput, PythonEnvs, make_registered
from jaxppo._tools.plots.video_writer import VideoWriter
from jaxppo._utils.messages import require
from jaxppo.envs import BUILT_IN, EnvLike, env_name, open_env
from jaxppo.networks import image_axes
from jaxppo.rollout import SteppedJaxEnvs

_GYMNASIUM_ARGUMENTS = {"max_steps": "max_episode_steps"}
_DEFAULT_FPS = 30
_PLANE_COLOURS = np.array(
    [[66, 135, 245], [245, 166, 35], [80, 200, 120], [230, 70, 70], [170, 110, 230], [240, 240, 90]]
)


@entry_point()
def record_video(
    agent: Agent,
    env: EnvLike,
    path: str | os.PathLike[str],
    episodes: int = 1,
    *,
    seed: int = EvaluationSettings.seed,
    deterministic: bool = EvaluationSettings.deterministic,
    max_steps: int = EvaluationSettings.max_steps,
    env_kwargs: Mapping[str, Any] = MappingProxyType({}),
) -> Scores:
    """Writes episodes to an .mp4 or .gif file, and returns their scores.

    The pictures come from the env's `render`: Gymnasium's, also for a built-in env of the same
    name, or a JAX env's `render(state)`. Without either, the image observations are recorded.
    The other arguments are those of `evaluate`.
    """
    settings = EvaluationSettings(episodes, seed, deterministic, max_steps)
    writer = VideoWriter(path)
    if not isinstance(agent, Agent):
        raise TypeError(f"A video needs the agent of an env, not a {type(agent).__name__}.")
    kwargs, grouping = env_kwargs, grouping_of(agent)
    if isinstance(env, str) and env in BUILT_IN and env in gymnasium.registry:
        kwargs = {_GYMNASIUM_ARGUMENTS.get(name, name): x for name, x in kwargs.items()}
    with open_env(_renderable(env, kwargs), 1, kwargs=kwargs, grouping=grouping) as opened:
        envs = opened if isinstance(opened, PythonEnvs) else SteppedJaxEnvs(opened, 1)
        if envs.count > envs.num_agents:
            raise ValueError(f"env is a batch of {envs.count}. A video needs one, or its name.")
        frame, fps = _renderer(env, opened, envs)
        check_same_spaces(agent.policy, envs)
        with writer.recording(fps or _DEFAULT_FPS):
            return score_on_host(envs, settings, agent, lambda view: writer.add(frame(view)))


def _renderer(env: EnvLike, opened: Any, envs: Any) -> tuple[Callable[[PolicyInput], Any], Any]:
    """Returns a function that draws the current step, and the env's frame rate if it has one."""
    first: Any = getattr(opened, "first", None)
    if getattr(first, "render_mode", None) == "rgb_array":
        return lambda _: _render(first), first.metadata.get("render_fps")
    if envs is not opened and (draw := getattr(opened, "render", None)):
        return lambda _: draw(jax.tree.map(lambda x: x[0], envs.state)), None
    space = envs.observation_space
    if isinstance(space, gymnasium.spaces.Box) and image_axes(space):
        return lambda view: _as_picture(space, view.observation[0]), None
    raise ValueError(
        f"{env_name(env)} draws no pictures, and its observations are not images. Name a "
        'Gymnasium env with the same spaces, make yours with render_mode="rgb_array", or '
        "give a JAX env a method render(state)."
    )


def _renderable(env: EnvLike, kwargs: Mapping[str, Any]) -> EnvLike:
    """Swaps a name for Gymnasium's env of that name, if that one can draw."""
    if not isinstance(env, str):
        return env
    # Opening it refuses an unknown name, and imports what it needs.
    name = f"gymnasium:{env}" if env in gymnasium.registry else env
    with open_env(name, 1, kwargs=kwargs) as opened:
        plain, spec = getattr(opened, "first", None), gymnasium.registry.get(env.rpartition(":")[2])
        if not (spec and plain and "rgb_array" in plain.metadata.get("render_modes", ())):
            return env
    drawing = dataclasses.replace(spec, kwargs=spec.kwargs | {"render_mode": "rgb_array"})
    return functools.partial(make_registered, drawing)


def _render(env: gymnasium.Env) -> Any:
    try:
        if hasattr(env.unwrapped, "mujoco_renderer"):
            return _render_mujoco(env)
        return env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        require("pygame", "video")
        raise ImportError(f"Drawing this env needs a package: {error}") from None


def _render_mujoco(env: gymnasium.Env) -> Any:
    """Renders with EGL where there is no screen, because Gymnasium would pick GLFW and fail."""
    chosen = {"MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"} & {k for k, x in os.environ.items() if x}
    use_egl = sys.platform == "linux" and not chosen
    if use_egl:
        os.environ["MUJOCO_GL"] = "egl"
    try:
        return env.render()
    except Exception as error:  # OpenGL's bindings fail under many types.
        raise RuntimeError(
            f"MuJoCo could not draw: {error!r}. Without a screen it needs EGL (libegl1 and "
            "libgl1-mesa-dri on Debian), or OSMesa and MUJOCO_GL=osmesa."
        ) from error
    finally:
        if use_egl:
            del os.environ["MUJOCO_GL"]


def _as_picture(space: gymnasium.spaces.Box, image: np.ndarray) -> np.ndarray:
    """Converts an observation to RGB. A frame stack shows its newest, and planes get colours."""
    image = np.moveaxis(image, image_axes(space), (0, 1))  # type: ignore[arg-type]
    image = image.reshape(*image.shape[:2], -1)
    pixels = space.dtype == np.uint8 and space.high.max() > 1
    if image.shape[-1] == 3:
        return image if pixels else np.clip(image * 255.0, 0, 255)
    if pixels:
        return image[..., -1:].repeat(3, axis=-1)
    colours = np.resize(_PLANE_COLOURS, (image.shape[-1], 3))
    return np.clip(np.clip(image, 0, 1) @ colours, 0, 255)
