import html
import json
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from robustness_toys import SHIFTED, Forgetful, cue
from toys import CUE_SPEC

from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import during, make
from attnpolicy.robustness.report import Report
from attnpolicy.robustness.suites import condition

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def test_the_files_agree_and_keep_names_as_text(tmp_path):
    name, folder = '../<script>alert("x")</script>&\x01', tmp_path / "vidéo 图"
    policy, dark = LocalPolicy(name, Forgetful()), condition(make("darkness", 1), name=name)
    report = run_suite(policy, "paper", perturb=dark, max_steps=8, episodes=9)
    page = report.write(folder).read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "\x01" not in page and not re.search("https?:", page)
    assert page.count('src="data:image/gif;base64,') == 6 and "9 of 9 episodes were truncated" in page
    assert "If one game in ten collapses, 9 episodes have a 39% chance of missing it" in page
    stored = (folder / "report.json").read_text(encoding="utf-8")
    assert Report.from_json(stored, "").model_dump() == report.model_dump()
    assert (json.loads(stored)["version"], json.loads(stored)["verdict"]) == (1, "fail")
    [suite] = ElementTree.parse(folder / "junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("5", "1")
    [failure] = suite.iter("failure")
    assert "attnpolicy replay" in failure.text
    files = {path.relative_to(folder).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"junit.xml", "report.html", "report.json", report.conditions[-1].case_file}


def test_a_report_of_the_first_release_still_opens(tmp_path):
    clean = {"name": "clean", "description": "Unchanged frames", "verdict": "pass", "reason": "It beats random play."}
    clean |= {"retention": 1, "interval": [1, 1], "returns": [3, 4], "truncated": [False, False], "steps": [9, 9]}
    stored = {"version": 1, "verdict": "pass", "policy": "p", "suite": "paper", "threshold": 0.9, "seconds": 1}
    stored |= {"conditions": [clean, clean | {"name": "easy"}], "random_returns": [0, 1], "seeds": [0, 1]}
    stored |= {"env": {"id": "Cue-v0"}, "spec": CUE_SPEC.model_dump(), "attnpolicy": "0.1.0", "command": None}
    assert "+3.5" in Report.from_json(json.dumps(stored), "").write(tmp_path).read_text(encoding="utf-8")


# The page allows no script, so another page frames it at a phone's width and measures it.
MEASURE = """<iframe src="report.html" style="width: 360px; height: 700px; border: 0" onload="
  const page = this.contentDocument, box = (element) => element.getBoundingClientRect();
  document.body.textContent = JSON.stringify({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    first: [...page.querySelectorAll('h1, .worst li')].filter((e) => box(e).bottom < 700).map((e) => e.innerText),
    rows: [...page.querySelectorAll('tr td:nth-child(2)')].map((cell) => cell.innerText),
    images: [...page.images].map((image) => image.naturalWidth),
    curves: [...page.querySelectorAll('.curve polyline')].map((line) => box(line).width),
    requests: this.contentWindow.performance.getEntriesByType('resource').length,
    lost: [...page.links].filter((link) => !page.querySelector(link.hash)).length,
  })"></iframe>"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_a_page_of_100_conditions_reads_well_on_a_phone(tmp_path):
    fine = [condition(make("darkness", n / 500), name=f"a_long_name_with_no_spaces_in_it_{n}") for n in range(1, 100)]
    worst = condition(SHIFTED, name="the worst")
    unsettled = condition(during(SHIFTED, 0, 0), name="unsettled", threshold=0.83)
    run_suite(
        cue(), perturb=[*fine[1:], unsettled, worst], episodes=3, max_steps=9, find_limit=True, out=tmp_path, seed=3
    )
    assert (tmp_path / "report.html").stat().st_size < 2_000_000
    (tmp_path / "measure.html").write_text(MEASURE)
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --allow-file-access-from-files --dump-dom"
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [CHROMIUM, *flags.split(), *offline, f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, (tmp_path / "measure.html").as_uri()], capture_output=True, text=True, timeout=120)
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom.stdout, re.S)[1]))
    assert (seen["overflow"], seen["requests"], seen["lost"]) == (0, 0, 0)
    assert seen["first"][0] == "cue fails the custom suite" and seen["first"][1].startswith("the worst: It keeps")
    assert seen["rows"] == ["fail", "inconclusive"] + ["pass"] * 99
    assert len(seen["images"]) == 102 and min(seen["images"]) > 0
    assert len(seen["curves"]) == 3 and min(seen["curves"]) > 200
