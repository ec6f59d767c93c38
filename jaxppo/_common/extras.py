"""Packages that only an extra installs."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Imports a module, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs the {extra} extra, and {error.name} is not installed. In jaxppo's source "
            f'folder, run: pip install ".[{extra}]"'
        ) from None
