"""Perturbations: frozen values that change an episode's raw RGB frames or its actions, the same way for one seed."""

from typing import TYPE_CHECKING

from attnpolicy.lazy import on_first_use

if TYPE_CHECKING:
    from .catalogue import CATALOGUE, PerturbationSpec, make
    from .core import Effect, Perturbation, compose, during
    from .functions import from_function
    from .kinds import Kind
else:
    __getattr__ = on_first_use(
        __name__,
        {
            "catalogue": ("CATALOGUE", "PerturbationSpec", "make"),
            "core": ("Effect", "Perturbation", "compose", "during"),
            "functions": ("from_function",),
            "kinds": ("Kind",),
        },
    )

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
