"""A test's result, and the three files that it is written as."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

import jinja2
from pydantic import Field

from attnpolicy.files import write_text
from attnpolicy.pictures import write_gif
from attnpolicy.spec import EnvSpec, PolicySpec, Settings, Stored
from attnpolicy.terminal import printable

from .statistics import CONFIDENCE, Verdict


class ConditionResult(Settings):
    name: str
    description: str
    verdict: Verdict
    reason: str
    retention: float | None
    interval: tuple[float, float] | None
    returns: tuple[float, ...]  # one for each seed, as are the next two
    truncated: tuple[bool, ...]
    steps: tuple[int, ...]
    clip: tuple[Any, ...] = Field(default=(), exclude=True, repr=False)  # pictures, for the page alone

    @property
    def mean(self) -> float:
        return fmean(self.returns)


class Report(Stored):
    verdict: Verdict
    policy: str
    suite: str
    threshold: float
    conditions: tuple[ConditionResult, ...]
    random_returns: tuple[float, ...]
    seeds: tuple[int, ...]
    env: EnvSpec
    spec: PolicySpec
    seconds: float
    attnpolicy: str
    command: str | None = None

    def write(self, folder: Path | str) -> Path:
        """Write `report.json`, `junit.xml` and `report.html`, and return the page's path."""
        folder = Path(folder)
        write_text(folder / "report.json", self.model_dump_json(indent=2) + "\n")
        write_text(folder / "junit.xml", _junit(self))
        write_text(folder / "report.html", _page(self))
        return folder / "report.html"


def _junit(report: Report) -> str:
    verdicts = [condition.verdict for condition in report.conditions]
    name = printable(f"attnpolicy.{report.policy}.{report.suite}")
    root = ElementTree.Element("testsuites")
    counts = {"tests": len(verdicts), "failures": verdicts.count("fail"), "skipped": verdicts.count("inconclusive")}
    suite = ElementTree.SubElement(
        root, "testsuite", {k: str(v) for k, v in counts.items()}, name=name, errors="0", time=str(report.seconds)
    )
    for condition in report.conditions:
        case = ElementTree.SubElement(suite, "testcase", classname=name, name=printable(condition.name))
        if condition.verdict != "pass":
            tag = "failure" if condition.verdict == "fail" else "skipped"
            ElementTree.SubElement(case, tag, message=condition.reason)
        ElementTree.SubElement(case, "system-out").text = f"Mean return {condition.mean:.2f}. {condition.reason}"
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _page(report: Report) -> str:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(mean=fmean, percent="{:.0%}".format, score="{:+,.1f}".format, gif=_gif_address)
    scores = [*report.random_returns, *(score for condition in report.conditions for score in condition.returns)]
    template = pages.get_template("report.html")
    return template.render(report=report, lowest=min(scores), highest=max(scores), confidence=CONFIDENCE)


def _gif_address(clip: tuple[Any, ...]) -> str:
    data = BytesIO()
    write_gif(data, clip, rate=10)
    return f"data:image/gif;base64,{b64encode(data.getvalue()).decode()}"
