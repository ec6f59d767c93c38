"""The `jaxppo` command."""

import gc
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jaxppo._utils.messages import printable, suggest

__all__ = ["main"]

_COMMANDS = {
    "train": "ENV|PRESET|FILE.toml [flags]   train, or resume the run in --run-dir",
    "eval": "DIR [flags]                    score a run's agent, or film it with --video",
    "sweep": "ENV|PRESET|FILE.toml [flags]   train a --grid of seeds and settings",
    "plot": "DIR [DIR ...] [flags]          draw the learning curves of runs or sweeps",
    "analyze": "DIR [DIR ...] [flags]          score and compare dialogue policies",
    "export": "DIR [OUT] [flags]              write a policy as ONNX, or a language model",
}
_USAGE = "\n".join(
    [
        "usage:",
        *(f"  jaxppo {name:<8}{text}" for name, text in _COMMANDS.items()),
        "Add --help to a command for its flags.",
    ]
)
_INTERRUPTED, _NO_READER = 130, 141


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status. JAXPPO_TRACEBACK=1 shows errors in full."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("", "-h", "--help"):
        print(_USAGE, file=sys.stdout if name else sys.stderr)
        return 0 if name else 2
    try:
        if name not in _COMMANDS:
            raise ValueError(f"There is no command {name!r}. {suggest(name, _COMMANDS)}")
        command = _load(name)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command(rest)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _output_is_closed():
            return _NO_READER
        if os.environ.get("JAXPPO_TRACEBACK"):
            raise
        expected = isinstance(error, ValueError | TypeError | OSError | ImportError | RuntimeError)
        message = error if expected else f"{error!r}. JAXPPO_TRACEBACK=1 shows where."
        # A note of several lines is a worker's traceback.
        advice = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        print("error:", *map(printable, [message, *advice]), file=sys.stderr)
        return 1
    return 0


def _output_is_closed() -> bool:
    """Returns whether stdout has no reader, as after `| head`. Other broken pipes are errors."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For Python's last flush.
        return True
    return False


def _load(name: str) -> Callable[[list[str]], None]:
    """Imports a command with garbage collection off, which would slow that by a sixth."""
    gc.disable()
    try:
        from jaxppo._devices import compilation_cache  # It imports JAX, which --help does without.

        return compilation_cache.enabled()(importlib.import_module(f"jaxppo.cli._{name}").run)
    finally:
        gc.freeze()
        gc.enable()


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    text = re.sub(r"\A\x1b\[33m(.*)\x1b\[0m\Z", r"\1", str(message), flags=re.S)  # Gymnasium's.
    print(f"warning: {printable(text)}", file=sys.stderr)
