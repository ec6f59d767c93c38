"""Lets pickles find the public names whose private modules have moved since a release."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
from typing import Any

# Each old module, and the public one that has its names.
_MOVED = {
    **dict.fromkeys(["_evaluation", "_imitation", "_imitation.settings", "_study"], "jaxppo"),
    **dict.fromkeys(["_study.results", "run._health", "run._train"], "jaxppo"),
    **dict.fromkeys(["lm._config", "lm._evaluation", "lm._groups", "lm._lora"], "jaxppo.lm"),
    **dict.fromkeys(["lm._reward_model", "lm._rewards"], "jaxppo.lm"),
    "lm._example_tasks": "jaxppo.lm.data.example_tasks",
}


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.startswith("jaxppo.") and name.removeprefix("jaxppo.") in _MOVED:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        home = importlib.import_module(_MOVED[module.__name__.removeprefix("jaxppo.")])
        vars(module)["__getattr__"] = lambda name: getattr(home, name)


def forward_old_modules() -> None:
    sys.meta_path.append(_Forwarder())
