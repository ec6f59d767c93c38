"""Lets MuJoCo draw where there is no screen."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

_SETTINGS = "MUJOCO_GL", "DISPLAY", "WAYLAND_DISPLAY"


@contextlib.contextmanager
def offscreen() -> Iterator[None]:
    """Draws with EGL if there is no screen, because MuJoCo would pick GLFW and fail."""
    with contextlib.ExitStack() as undo:
        try:
            if sys.platform == "linux" and not any(map(os.environ.get, _SETTINGS)):
                _use_egl(undo)
            yield
        except (TypeError, ValueError):  # Such as for a camera that the model lacks.
            raise
        except Exception as error:  # OpenGL's bindings fail under many types.
            raise RuntimeError(
                f"MuJoCo could not draw: {error!r}. Without a screen it needs EGL (libegl1 and "
                "libgl1-mesa-dri on Debian), or OSMesa and MUJOCO_GL=osmesa."
            ) from error


def _use_egl(undo: contextlib.ExitStack) -> None:
    os.environ["MUJOCO_GL"] = "egl"  # Gymnasium reads it when it first draws.
    undo.callback(os.environ.pop, "MUJOCO_GL")
    # MuJoCo's own renderer read it at the import, which is before an agent can exist.
    renderer = getattr(sys.modules.get("mujoco"), "Renderer", None)
    chosen: Any = renderer and getattr(sys.modules[renderer.__module__], "gl_context", None)
    if hasattr(chosen, "GLContext"):
        undo.callback(setattr, chosen, "GLContext", chosen.GLContext)
        chosen.GLContext = importlib.import_module("mujoco.egl").GLContext
