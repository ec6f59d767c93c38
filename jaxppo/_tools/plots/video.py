"""`record_video`: records an agent's episodes."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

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
from jaxppo._tools.plots import mujoco_gl
from jaxppo._tools.plots.video_writer import VideoWriter
from jaxppo._utils.messages import require
from jaxppo.envs import BUILT_IN, Brax, EnvLike, RslRlEnvs, env_name, open_env
from jaxppo.networks import image_axes
from jaxppo.rollout import SteppedJaxEnvs

_GYMNASIUM_ARGUMENTS = {"max_steps": "max_episode_steps"}
_DEFAULT_FPS = 30
_FRAMES_AT_ONCE = 250  # Playground's render sets OpenGL up anew for each list of states.
_PLANE_COLOURS = np.array(
    [[66, 135, 245], [245, 166, 35], [80, 200, 120], [230, 70, 70], [170, 110, 230], [240, 240, 90]]
)


class _Camera(NamedTuple):
    capture: Callable[[PolicyInput], Any]
    """Returns the current step's picture, or what `draw` needs for it."""
    fps: float | None = None
    draw: Callable[[list[Any]], Iterable[Any]] | None = None
    """Turns several captures into pictures."""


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
    render_kwargs: Mapping[str, Any] = MappingProxyType({}),
) -> Scores:
    """Writes episodes to an .mp4 or .gif file, and returns their scores.

    The pictures come from the env's `render`: Gymnasium's, also for a built-in env of the same
    name, Playground's or Brax's, or a JAX env's `render(state)`. Without one, the image
    observations are recorded. `render_kwargs`, such as Playground's `camera`, go to a JAX env's.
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
            raise ValueError(f"env is a batch of {envs.count}, but a video needs a single env.")
        if isinstance(envs, RslRlEnvs):
            envs.observe_as(agent.policy.observation_space)
        camera = _camera(env, opened, envs, render_kwargs)
        check_same_spaces(agent.policy, envs)
        captured: list[Any] = []

        def write() -> None:
            for picture in camera.draw(captured) if camera.draw and captured else captured:
                writer.add(picture)
            captured.clear()

        def watch(view: PolicyInput) -> None:
            captured.append(camera.capture(view))
            if not camera.draw or len(captured) == _FRAMES_AT_ONCE:
                write()

        with writer.recording(camera.fps or _DEFAULT_FPS):
            scores = score_on_host(envs, settings, agent, watch)
            write()
        return scores


def _camera(env: EnvLike, opened: Any, envs: Any, options: Mapping[str, Any]) -> _Camera:
    if isinstance(opened, Brax) and hasattr(opened.env, "render"):
        seconds = float(getattr(opened.env, "dt", 0)) * (opened.action_repeat or 1)
        draw = functools.partial(_render_states, opened.env, options)
        return _Camera(lambda _: opened._to_draw(envs.state), seconds and 1 / seconds, draw)
    if envs is not opened and (render := getattr(opened, "render", None)):
        return _Camera(lambda _: render(jax.tree.map(lambda x: x[0], envs.state), **options))
    if options:
        raise ValueError(
            f"render_kwargs has {list(options)}, but would have no effect: they go to the render "
            "of a JAX env. A Gymnasium env takes such options in env_kwargs."
        )
    first: Any = envs.simulator if isinstance(envs, RslRlEnvs) else getattr(opened, "first", None)
    if getattr(first, "render_mode", None) == "rgb_array":
        return _Camera(lambda _: _render(first), getattr(first, "metadata", {}).get("render_fps"))
    space = envs.observation_space
    if isinstance(space, gymnasium.spaces.Box) and image_axes(space):
        return _Camera(lambda view: _as_picture(space, view.observation[0]))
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
        if hasattr(getattr(env, "unwrapped", env), "mujoco_renderer"):
            with mujoco_gl.offscreen():
                return env.render()
        return env.render()
    except gymnasium.error.DependencyNotInstalled as error:
        require("pygame", "video")
        raise ImportError(f"Drawing this env needs a package: {error}") from None


def _render_states(env: Any, options: Mapping[str, Any], states: list[Any]) -> Any:
    is_mujoco = hasattr(env, "mj_model") or hasattr(getattr(env, "sys", None), "mj_model")
    with mujoco_gl.offscreen() if is_mujoco else contextlib.nullcontext():
        return env.render(states, **options)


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
