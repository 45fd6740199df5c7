"""Shrinking a failure. Simpler means fewer perturbations, then weaker ones, then a shorter stretch of steps."""

from collections.abc import Callable
from functools import partial

from .perturbations import Perturbation, compose, during

GRADES = 128  # of strength, between none and the condition's

Fails = Callable[[Perturbation], bool]


def _edge(fails: Callable[[int], bool], failing: int, passing: int) -> int:
    """Bisect to a number that fails, next to one that does not. Neither end is tried."""
    while abs(failing - passing) > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(middle) else (failing, middle)
    return failing


def _weakened(layers: list[Perturbation], at: int, grade: int) -> Perturbation:
    return compose(*layers[:at], layers[at].weakened(grade / GRADES), *layers[at + 1 :])


def shrink(perturbation: Perturbation, fails: Fails, span: Callable[[Perturbation], tuple[int, int]]) -> Perturbation:
    """Return a simpler perturbation that still fails. `span` gives the first and last step that one can act on."""
    layers = list(perturbation.layers())
    for at in reversed(range(len(layers))):
        if (fewer := layers[:at] + layers[at + 1 :]) and fails(compose(*fewer)):
            layers = fewer
    for at in range(len(layers)):
        graded = partial(_weakened, layers, at)
        layers = list(graded(_edge(lambda grade: fails(graded(grade)), GRADES, 0)).layers())  # noqa: B023
    weakest = compose(*layers)
    first, last = span(weakest)
    last = _edge(lambda step: fails(during(weakest, first, step)), last, first - 1)
    first = _edge(lambda step: fails(during(weakest, step, last)), first, last + 1)
    return during(weakest, first, last)
