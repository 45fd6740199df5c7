"""Perturbations: frozen values that change an episode's raw RGB frames or its actions, the same way for one seed."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .catalogue import CATALOGUE, PerturbationSpec, make
    from .core import Effect, Perturbation, compose, during
    from .functions import from_function
    from .kinds import Kind
else:

    def __getattr__(name):
        """Import on first use, because `attnpolicy --help` imports this package for its command."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import catalogue, core, functions

        return (vars(catalogue) | vars(core) | vars(functions))[name]


__all__ = [
    "CATALOGUE",
    "Effect",
    "Kind",
    "Perturbation",
    "PerturbationSpec",
    "compose",
    "during",
    "from_function",
    "make",
]
