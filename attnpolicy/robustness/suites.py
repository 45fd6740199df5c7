"""Suites: the named conditions that a policy is tested under, besides clean play."""

from dataclasses import dataclass

from attnpolicy.errors import UnknownNameError
from attnpolicy.rollout import Perturbation

from .perturbations import GaussianNoise, Tint


@dataclass(frozen=True)
class Condition:
    name: str
    description: str
    perturbation: Perturbation | None


@dataclass(frozen=True)
class Suite:
    name: str
    conditions: tuple[Condition, ...]


CLEAN = Condition("clean", "Unchanged frames", None)

# The three levels of Khetarpal and Precup (2018).
PAPER = Suite(
    "paper",
    (
        Condition("easy", "Gaussian noise, sigma 0.1", GaussianNoise(0.1)),
        Condition("moderate", "Half of the frames tinted green", Tint(hue=0.25)),
        Condition("difficult", "Half of the frames tinted at random", Tint(hue=None)),
    ),
)

SUITES = {suite.name: suite for suite in (PAPER,)}


def find_suite(name: str) -> Suite:
    if name not in SUITES:
        raise UnknownNameError("suite", name, SUITES)
    return SUITES[name]
