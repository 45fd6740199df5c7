"""Perturbations: frozen values that change an episode's raw RGB frames or its actions, the same way for one seed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .catalogue import CATALOGUE as CATALOGUE
    from .catalogue import PerturbationSpec as PerturbationSpec
    from .catalogue import make as make
    from .core import Effect as Effect
    from .core import Perturbation as Perturbation
    from .core import compose as compose
    from .core import during as during
    from .functions import from_function as from_function
    from .kinds import Kind as Kind

# Imported on first use, because `attnpolicy --help` imports this package for its command.
_HOMES = {
    "CATALOGUE": "catalogue",
    "PerturbationSpec": "catalogue",
    "make": "catalogue",
    "Effect": "core",
    "Perturbation": "core",
    "compose": "core",
    "during": "core",
    "from_function": "functions",
    "Kind": "kinds",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
