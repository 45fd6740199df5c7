"""Turning other people's networks into policy files."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .convert import import_file
    from .pytorch import import_torch

__all__ = ["import_file", "import_torch"]

_HOMES = {"import_file": "convert", "import_torch": "pytorch"}  # imported on first use, to keep `--help` quick

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
