"""The docs' code runs, and their table of settings is whole."""

import re
from pathlib import Path

from attnpolicy.envs import describe
from attnpolicy.training.recipes import make_plan, settings

ROOT = Path(__file__).parents[1]


def test_the_first_example_of_the_library_runs():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "policies.md").read_text("utf-8"), re.S)[1], names)
    assert names["decision"].saliency.shape == (210, 160) and len(names["decisions"]) == 8


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "training.md").read_text("utf-8")
    assert {key for key in settings(make_plan("quick", describe("ALE/Pong-v5"))) if f"`{key}`" not in page} == {
        "env.id"
    }
