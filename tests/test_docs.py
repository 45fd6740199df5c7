"""The docs' code runs, and their table of settings is whole."""

import re
from pathlib import Path

from attnpolicy.envs import describe
from attnpolicy.training.recipes import FIXED, STUDENT, make_plan, settings

ROOT = Path(__file__).parents[1]


def test_the_first_example_of_the_library_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "policies.md").read_text("utf-8"), re.S)[1], names)
    assert names["decision"].saliency.shape == (210, 160) and len(names["decisions"]) == 8


def test_every_setting_is_documented():
    pages = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("training.md", "hardening.md"))
    plans = [make_plan(name, describe("ALE/Pong-v5")) for name in ("quick", "unreal")]
    keys = {key for plan in (*plans, plans[0].changed(recipe=STUDENT)) for key in settings(plan)}
    assert {key for key in keys if f"`{key}`" not in pages} <= FIXED
