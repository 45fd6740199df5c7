"""The fixture `robustness`. Pytest loads this in every run, so it imports nothing until a test calls it."""

import os
import shlex
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zlib import crc32

import pytest

if TYPE_CHECKING:
    from attnpolicy.robustness.report import Report


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("attnpolicy")
    group.addoption(
        "--attnpolicy-out",
        metavar="DIR",
        default="attnpolicy-report",
        help="the folder for each robustness test's report and failure cases (default: %(default)s)",
    )
    group.addoption("--attnpolicy-strict", action="store_true", help="fail, rather than skip, an inconclusive test")


@pytest.fixture
def robustness(request: pytest.FixtureRequest) -> Callable[..., "Report"]:
    """Call it like `attnpolicy.robustness.harness.run_suite`. It fails the test if a condition fails."""
    config, test, calls = request.config, request.node.nodeid, count()

    def check(policy: Any, suite: Any = None, **options: Any) -> "Report":
        __tracebackhide__ = True
        from attnpolicy.errors import InputError
        from attnpolicy.robustness.cases import slug
        from attnpolicy.robustness.harness import run_suite

        name = f"{slug(request.node.name)}-{crc32(f'{test} {next(calls)}'.encode()):08x}"
        out = Path(options.pop("out", None) or config.invocation_params.dir / config.getoption("attnpolicy_out") / name)
        place = os.path.relpath(request.node.path, config.invocation_params.dir)
        options.setdefault("command", shlex.join(["pytest", f"{place}::{test.partition('::')[2]}"]))
        try:
            report = run_suite(policy, suite, out=out, **options)
        except InputError as error:
            raise error.with_traceback(None) from error.__cause__
        if report.verdict == "pass":
            return report
        troubled = [result for result in report.worst_first if result.verdict != "pass"]
        clean = report.conditions[0]
        # A policy that has stopped working altogether leaves every condition unsettled, and must not be skipped.
        broken = clean.verdict != "pass"
        lines = [f"{report.policy}, suite {report.suite}: {report.verdict}"]
        lines += [report.explain(result, out) for result in ([clean] if broken and clean.returns else troubled)]
        message = "\n".join([*lines, *report.caveats, f"Report: {out / 'report.html'}"])
        if report.verdict == "fail" or broken or config.getoption("attnpolicy_strict"):
            pytest.fail(message, pytrace=False)
        pytest.skip(message)

    return check
