"""What a test needs from where it runs, be that live games or a recording."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from attnpolicy.policy import Policy
from attnpolicy.spec import EnvSpec

from .cases import Case, Showing
from .own import Function, as_option, modules_behind
from .perturbations import Perturbation
from .report import ConditionResult
from .statistics import Judgement
from .suites import Condition


class Bench(ABC):
    env: EnvSpec | None = None

    def __init__(self, policy: Policy, source: str, threshold: float, quiet: bool) -> None:
        self.policy, self.source, self.threshold, self.quiet = policy, source, threshold, quiet

    @abstractmethod
    def measure(self, conditions: Sequence[Condition], title: str, pictures: bool = False) -> list[ConditionResult]:
        """Judge each condition against clean frames."""

    @abstractmethod
    def pin_down(self, condition: Condition, result: ConditionResult) -> tuple[Case, Showing]:
        """Shrink a failed condition to one case, or raise NoCaseError."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The report's fields about where it ran, once something has been measured."""

    def _result(self, condition: Condition, judgement: Judgement, **measured: Any) -> ConditionResult:
        return ConditionResult(
            name=condition.name,
            description=condition.description,
            verdict=judgement.verdict,
            reason=judgement.reason,
            threshold=condition.threshold_or(self.threshold),
            interval=judgement.interval,
            perturbation=condition.perturbation.spec if condition.perturbation else None,
            env_change=dict(condition.env),
            **measured,
        )

    def _case(self, condition: Condition, shrunk: Perturbation | None, showing: Showing, **place: Any) -> Case:
        return Case(
            condition=condition.name,
            summary=showing.summary,
            policy=self.source,
            policy_version=self.policy.version,
            perturbation=shrunk.spec if shrunk else None,
            functions=Function.all_in(shrunk),
            imports=tuple(map(as_option, modules_behind(shrunk, self.env.id if self.env else None))),
            trace=showing.trace,
            **place,
        )
