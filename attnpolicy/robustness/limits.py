"""Searching each perturbation for the strength at which the policy falls below the threshold."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .perturbations import Perturbation
from .report import ConditionResult, Limit, Point
from .suites import Condition

ROUNDS = 7  # at most, after the five severities
PRECISION = 0.05  # of the limit's distance from no change

Measure = Callable[[Sequence[Condition], str], list[ConditionResult]]


class _Search:
    def __init__(self, condition: Condition, perturbation: Perturbation, threshold: float) -> None:
        self.condition, self.perturbation, self.threshold = condition, perturbation, threshold
        self.kind = kind = perturbation.kind
        self.points: dict[float, Point] = {}
        if (perturbation.strength - kind.neutral) * (kind.limit - kind.neutral) < 0 and kind.opposite is not None:
            self.end, ladder = kind.opposite, [self._between(kind.neutral, kind.opposite, n / 5) for n in range(1, 6)]
        else:
            self.end, ladder = kind.limit, list(kind.severities)
        self.ladder = list(dict.fromkeys(ladder))

    def _between(self, weak: float, strong: float, share: float = 0.5) -> float:
        strength = weak + share * (strong - weak)
        return round(strength) if self.kind.whole else float(f"{strength:.4g}")

    def result(self) -> Limit:
        points = sorted(self.points.values(), key=lambda point: abs(point.strength - self.kind.neutral))
        held = [self.kind.neutral, *(point.strength for point in points)]
        at = next((at for at, point in enumerate(points) if point.figure < self.threshold), len(points))
        name = self.perturbation.name + "".join(f", {key} {value}" for key, value in self.perturbation.options)
        return Limit(
            name=self.condition.name if self.perturbation.parts or self.condition.env else name,
            unit=self.kind.unit,
            threshold=self.threshold,
            neutral=self.kind.neutral,
            changed_env=bool(self.condition.env),
            holds=held[at],
            breaks=points[at].strength if at < len(points) else None,
            points=tuple(points),
        )

    def next_strengths(self) -> list[float]:
        if not self.points:
            return self.ladder
        found = self.result()
        if found.breaks is None:
            wanted = self.end
        elif not self.kind.whole and abs(found.breaks - found.holds) <= PRECISION * abs(found.breaks - found.neutral):
            return []
        else:
            wanted = self._between(found.holds, found.breaks)
        return [] if wanted in self.points or wanted == found.neutral else [wanted]

    def trial(self, strength: float) -> Condition:
        name = f"{self.condition.name} at {strength}"
        return replace(self.condition, name=name, perturbation=self.perturbation.with_strength(strength))


def find_limits(conditions: Sequence[Condition], threshold: float, measure: Measure) -> tuple[Limit, ...]:
    """Search all the conditions' perturbations together, a round at a time, and each only once."""
    searches: dict[object, _Search] = {}
    for condition in conditions:
        if (perturbation := condition.perturbation) is not None:
            search = _Search(condition, perturbation, condition.threshold_or(threshold))
            searches.setdefault(
                (replace(perturbation, strength=search.end), str(condition.env), search.threshold), search
            )
    for number in range(1 + ROUNDS):
        if trials := [(search, strength) for search in searches.values() for strength in search.next_strengths()]:
            results = measure([search.trial(strength) for search, strength in trials], f"Limits, round {number + 1}")
            for (search, strength), result in zip(trials, results, strict=True):
                assert result.figure is not None and result.interval is not None
                search.points[strength] = Point(
                    strength=strength, figure=result.figure, interval=result.interval, verdict=result.verdict
                )
    return tuple(search.result() for search in searches.values())
