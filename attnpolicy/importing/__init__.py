"""Turning other people's networks into policy files."""

from typing import TYPE_CHECKING

from attnpolicy.lazy import on_first_use

if TYPE_CHECKING:
    from .convert import import_file
    from .pytorch import import_torch
else:
    __getattr__ = on_first_use(__name__, {"convert": ("import_file",), "pytorch": ("import_torch",)})

__all__ = ["import_file", "import_torch"]
