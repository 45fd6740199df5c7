"""A test's result, and the files that it is written as."""

from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

from pydantic import Field, JsonValue

from attnpolicy.files import write_text
from attnpolicy.spec import EnvSpec, PolicySpec, Settings, Stored
from attnpolicy.terminal import printable

from .cases import Case, as_json
from .page import render
from .perturbations import PerturbationSpec
from .statistics import WORST_FIRST, Verdict, percent


class Moment(Settings):
    """A frame of a recording at which a perturbation changed the action."""

    frame: int
    seconds: float | None
    clean_action: str
    action: str
    value_given_up: float | None
    picture: str = Field(default="", exclude=True, repr=False)  # a data: address, for the page alone


class ConditionResult(Settings):
    name: str
    description: str
    verdict: Verdict
    reason: str
    threshold: float | None = None
    retention: float | None = None
    agreement: float | None = None
    interval: tuple[float, float] | None = None  # of whichever of those two it has
    returns: tuple[float, ...] = ()  # one for each seed, as are the next three
    truncated: tuple[bool, ...] = ()
    steps: tuple[int, ...] = ()
    random_returns: tuple[float, ...] | None = None  # in a changed environment
    frames: int | None = None
    disagreement: float | None = None  # this and the next two are means over decisions
    value_given_up: float | None = None
    attention_drift: float | None = None
    perturbation: PerturbationSpec | None = None
    env_change: dict[str, JsonValue] = Field(default_factory=dict)
    moments: tuple[Moment, ...] = ()
    case: Case | None = None
    case_file: str | None = None  # within the report's folder
    no_case: str | None = None  # why a failure has none
    picture: str = Field(default="", exclude=True, repr=False)
    case_picture: str = Field(default="", exclude=True, repr=False)

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def figure(self) -> float | None:
        return self.agreement if self.retention is None else self.retention

    @property
    def truncation(self) -> str:
        cut = sum(self.truncated)
        return f"{cut} of {len(self.truncated)} episodes were truncated before their end." if cut else ""

    @property
    def findings(self) -> list[str]:
        """The verdict's reason and the other figures, in sentences."""
        found = [self.reason]
        if self.returns:
            found.append(f"Mean return {self.mean:+,.2f} over {len(self.returns)} episodes.")
        if self.disagreement is not None:
            value = "" if self.value_given_up is None else f", giving up {self.value_given_up:.3g} of value a decision"
            found.append(f"{percent(self.disagreement)} of actions differ from the clean frame's{value}.")
        if self.attention_drift is not None:
            found.append(f"{percent(self.attention_drift)} of the attention moves.")
        return found


class Point(Settings):
    strength: float
    figure: float
    interval: tuple[float, float]
    verdict: Verdict


class Limit(Settings):
    """The estimate is at or above the threshold up to `holds`, and below it at `breaks`."""

    name: str
    unit: str
    threshold: float
    neutral: float
    changed_env: bool  # if so, even no perturbation may cost something
    holds: float
    breaks: float | None  # None if it holds at the strongest allowed
    points: tuple[Point, ...]  # weakest first

    @property
    def summary(self) -> str:
        if self.breaks is None:
            return f"Holds all the way to {self.holds:g} ({self.unit})."
        text = f"Falls below {100 * self.threshold:g}% between {self.holds:g} and {self.breaks:g} ({self.unit})."
        failed = next((at for at, point in enumerate(self.points) if point.verdict == "fail"), None)
        passed = [point.strength for point in self.points[:failed] if point.verdict == "pass"]
        sure = passed[-1] if passed else self.neutral, None if failed is None else self.points[failed].strength
        if sure == (self.holds, self.breaks):
            return text
        upper = "no strength tried is shown to fail" if sure[1] is None else f"{sure[1]:g} is shown to fail"
        return f"{text} By the intervals, {f'{sure[0]:g} is' if passed else 'none is'} shown to pass, and {upper}."


class Replayed(Settings):
    """The recording that a test was run on."""

    path: str
    frames: int
    every: int
    rate: float | None
    seed: int


class Report(Stored):
    """Played tests have `env`, `seeds` and `random_returns`, and recorded ones have `recording`."""

    verdict: Verdict
    policy: str
    policy_version: str = ""
    suite: str
    threshold: float
    conditions: tuple[ConditionResult, ...]
    limits: tuple[Limit, ...] = ()
    random_returns: tuple[float, ...] = ()
    seeds: tuple[int, ...] = ()
    env: EnvSpec | None = None
    recording: Replayed | None = None
    spec: PolicySpec
    seconds: float
    attnpolicy: str
    command: str | None = None

    @property
    def worst_first(self) -> list[ConditionResult]:
        return sorted(self.conditions, key=lambda c: (WORST_FIRST.index(c.verdict), c.name == "clean", c.figure or 0))

    @property
    def caveats(self) -> list[str]:
        """What a reader must know to trust the verdict."""
        if self.recording:
            return [
                "Agreement is not a score. The recording does not react to the policy, so a changed action may be "
                "harmless, and an unchanged one may be wrong."
            ]
        missed = 0.9 ** len(self.seeds)
        if missed > 0.1 and any(c.verdict == "pass" for c in self.conditions[1:]):
            return [
                f"If one game in ten collapses, {len(self.seeds)} episodes have a {missed:.0%} chance of missing it."
            ]
        return []

    def explain(self, result: ConditionResult, folder: Path) -> str:
        """A condition with its figures, and how to replay its failure."""
        lines = [f"{result.name} ({result.description}): {result.verdict}", " ".join(result.findings)]
        if result.case:
            lines += [result.case.summary, f"Replay: {result.case.command(folder)}"]
        elif result.no_case:
            lines.append(result.no_case)
        return printable("\n  ".join(lines))

    def write(self, folder: Path | str) -> Path:
        """Write `report.json`, `junit.xml`, `report.html` and any cases, and return the page's path."""
        folder = Path(folder)
        for case in filter(None, (condition.case for condition in self.conditions)):
            write_text(folder / case.file, as_json(case))
        write_text(folder / "report.json", as_json(self))
        write_text(folder / "junit.xml", _junit(self, folder))
        write_text(folder / "report.html", render(self, folder))
        return folder / "report.html"


def _junit(report: Report, folder: Path) -> str:
    verdicts = [condition.verdict for condition in report.conditions]
    name = printable(f"attnpolicy.{report.policy}.{report.suite}")
    root = ElementTree.Element("testsuites")
    counts = {"tests": len(verdicts), "failures": verdicts.count("fail"), "skipped": verdicts.count("inconclusive")}
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name=name, errors="0", time=str(report.seconds)
    )
    for condition in report.conditions:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(condition.name))
        text = report.explain(condition, folder)
        if condition.verdict != "pass":
            tag = "failure" if condition.verdict == "fail" else "skipped"
            ElementTree.SubElement(case, tag, message=printable(condition.reason)).text = text
        ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
