"""Suites: the named conditions that a policy is tested under, besides clean play."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from attnpolicy.errors import InputError
from attnpolicy.spec import EnvSpec

from .perturbations import CATALOGUE, Perturbation, from_function, make
from .transfer import Change, usual_changes

EPISODES, THRESHOLD = 25, 0.9
MAX_CONDITIONS = 1000
MAX_NAME = 200


def check_threshold(threshold: float | None) -> None:
    if threshold is not None and not 0 <= threshold <= 1:
        raise InputError(f"The threshold is a share, from 0 to 1, not {threshold}. For 90%, pass 0.9.")


@dataclass(frozen=True)
class Condition:
    """A perturbation or plain function, a changed environment, or both. Without a threshold it takes the test's."""

    name: str
    description: str
    perturbation: Perturbation | None = None
    env: Change = field(default_factory=dict)
    threshold: float | None = None

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        if not (self.perturbation is None or isinstance(self.perturbation, Perturbation)):
            object.__setattr__(self, "perturbation", from_function(self.perturbation))

    def threshold_or(self, usual: float) -> float:
        return usual if self.threshold is None else self.threshold


def condition(
    perturbation: Perturbation | None = None,
    env: Change | None = None,
    *,
    name: str | None = None,
    threshold: float | None = None,
) -> Condition:
    """Make a condition that is named and described by what it does."""
    layers = list(perturbation.layers()) if perturbation else []
    changes = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in (env or {}).items()]
    if not (layers or changes):
        raise InputError("A condition needs a perturbation, a function or a change to the environment.")
    labels = [f"{p.name}={p.strength:g}" + "".join(f",{key}={value}" for key, value in p.options) for p in layers]
    phrases = [p.description for p in layers] + ([f"The environment with {', '.join(changes)}"] if changes else [])
    name = name or "+".join(labels + changes)[:MAX_NAME]
    return Condition(name, "; ".join(phrases), perturbation, dict(env or {}), threshold)


@dataclass(frozen=True)
class Suite:
    """Its threshold and episodes hold where the test is given none."""

    name: str
    conditions: tuple[Condition, ...]
    threshold: float | None = None
    episodes: int | None = None

    def __post_init__(self) -> None:
        check_threshold(self.threshold)
        if len(self.conditions) > MAX_CONDITIONS:
            raise InputError(f"The suite has {len(self.conditions):,} conditions. Keep to {MAX_CONDITIONS:,}.")
        [(name, count)] = Counter(c.name for c in (CLEAN, *self.conditions)).most_common(1)
        if count > 1:
            raise InputError(f"Two conditions are called {name!r}. Give each a name of its own, other than 'clean'.")


def distinct(conditions: Iterable[Condition]) -> tuple[Condition, ...]:
    """Drop exact repeats, as when two suites overlap."""
    named: dict[str, list[Condition]] = {}
    for each in conditions:
        if each not in named.setdefault(each.name, []):
            named[each.name].append(each)
    return tuple(each for group in named.values() for each in group)


def at_severity(name: str, severity: int) -> Condition:
    return condition(make(name, severity=severity), name=f"{name}@{severity}")


CLEAN = Condition("clean", "Unchanged frames")

# The three levels of Khetarpal and Precup (2018).
PAPER = Suite(
    "paper",
    (
        Condition("easy", "Gaussian noise, sigma 0.1", make("gaussian_noise", 0.1)),
        Condition("moderate", "Half of the frames tinted green", make("tint", 0.5, hue=0.25)),
        Condition("difficult", "Half of the frames tinted at random", make("tint", 0.5)),
    ),
)


def _family(family: str) -> list[Condition]:
    return [at_severity(k.name, severity) for k in CATALOGUE.values() if k.family == family for severity in (1, 3)]


def _transfer(env: EnvSpec | None) -> list[Condition]:
    if env is None:
        raise InputError("The suite transfer changes the environment, and a recording has none. Choose another suite.")
    return [condition(env=change) for change in usual_changes(env)]


def _full(env: EnvSpec | None) -> list[Condition]:
    rest = [at_severity(name, 3) for name in CATALOGUE] + (_transfer(env) if env else [])
    return list(distinct([*PAPER.conditions, *_family("camera"), *_family("timing"), *rest]))


# Each gives its conditions for an environment, or for None, which stands for a recording.
BUILT_IN: dict[str, Callable[[EnvSpec | None], Sequence[Condition]]] = {
    "paper": lambda _: PAPER.conditions,
    "camera": lambda _: _family("camera"),
    "timing": lambda _: _family("timing"),
    "transfer": _transfer,
    "full": _full,
}
