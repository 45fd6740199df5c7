import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from robustness_toys import SHIFTED, cue

from attnpolicy import InputError
from attnpolicy.envs import describe
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import CATALOGUE, compose, make
from attnpolicy.robustness.suite_files import assemble, parse_change, parse_perturbation, read_suite

SUITE = """
name = "yard"  # é
threshold = 0.8
episodes = 6
include = ["paper"]

[[conditions]]
name = "easy"
perturbation = "tint"
strength = 1
hue = 0.1
threshold = 0.5

[[conditions]]
perturbation = "fog"
severity = [1, 2]

[[conditions]]
name = "storm"
compose = [{ perturbation = "snow", severity = 1 }, { function = "robustness_toys:shifted", strength = 0.5 }]
env = { prize = 2 }
"""
TOYS = frozenset({"robustness_toys"})


def written(folder, text, encoding="utf-8", newline="\n"):
    (folder / "suite.toml").write_text(text, encoding, newline=newline)
    return folder / "suite.toml"


def test_a_file_sets_thresholds_sweeps_compositions_functions_and_keywords(tmp_path):
    suite = read_suite(written(tmp_path, SUITE), imported=TOYS)
    named = {condition.name: condition for condition in suite.conditions}
    assert list(named) == ["moderate", "difficult", "easy", "fog@1", "fog@2", "storm"]
    assert (named["easy"].perturbation, named["easy"].threshold) == (make("tint", 1, hue=0.1), 0.5)
    assert named["storm"].perturbation == compose(make("snow", severity=1), SHIFTED.with_strength(0.5))
    assert read_suite(written(tmp_path, SUITE, "utf-8-sig", "\r\n"), imported=TOYS) == suite
    report = run_suite(cue(), tmp_path / "suite.toml", imports=["robustness_toys"], cases=0)
    assert (report.suite, report.threshold, len(report.seeds)) == ("yard", 0.8, 6)
    assert [c.name for c in report.conditions if c.verdict == "fail"] == ["storm"]


def test_a_file_alone_cannot_have_code_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    for reference in ("planted:f", "planted.py:f", "robustness_toys:../planted.py:f", "robustness_toys:np.load"):
        with pytest.raises(InputError, match=r"--import|module:function"):
            read_suite(written(tmp_path, f'[[conditions]]\nfunction = "{reference}"'), imported=TOYS)
    assert "planted" not in sys.modules


def test_a_path_in_a_file_is_relative_to_it(tmp_path):
    (tmp_path / "yard.png").write_bytes((Path(__file__).parents[1] / "docs" / "before-after.gif").read_bytes())
    [only] = read_suite(written(tmp_path, '[[conditions]]\nperturbation = "background"\npath = "yard.png"')).conditions
    assert dict(only.perturbation.options)["path"] == str(tmp_path / "yard.png")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"fog"', '"fgo"', "condition 2: There is no perturbation 'fgo'. Did you mean 'fog'"),
        ("threshold = 0.5", "treshold = 0.5", "condition 1: There is no key 'treshold'. Did you mean 'threshold'"),
        ("hue =", "heu =", "Did you mean 'hue'"),
        ("[[conditions]]", "[[condition]]", "Did you mean 'conditions'"),
        ('["paper"]', '["papr"]', "Did you mean 'paper'"),
        ("0.8", "80", "For 90%, pass 0.9"),
        ("0.8", '"80%"', "threshold: Input should be a valid number"),
        ("0.8", "0,8", "not valid TOML: .* line 3"),
        ("strength = 1\n", "strength = 7\n", "from 0 to 1, not 7"),
        ("[1, 2]", "[1, 1]", "Two conditions are called 'fog@1'"),
        ("[1, 2]", "[]", "severity"),
        ('"storm"', '"clean"', "other than 'clean'"),
        (":shifted", ":shfted", "Did you mean 'shifted'"),
        ('name = "yard"', "version = 2", "Upgrade"),
        (SUITE, "", "no conditions"),
        (SUITE, "[conditions]\nname = 'a'", "double brackets"),
        (SUITE, "[[conditions]]\nname = 'a'", "needs a perturbation"),
        (SUITE, "a = " + "[" * 5000, "not valid TOML"),
        (SUITE, "#" * 2**21, "larger than"),
    ],
    ids=lambda text: re.sub(r"\W", "", text[:12]),
)
def test_a_mistake_names_the_file_the_place_and_the_fix(tmp_path, old, new, message):
    with pytest.raises(InputError, match=rf"suite\.toml.*{message}"):
        read_suite(written(tmp_path, SUITE.replace(old, new)), imported=TOYS)


def test_utf_16_is_named_as_the_cause(tmp_path):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_suite(written(tmp_path, SUITE, "utf-16"))


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("fog", make("fog")),
        ("fog@2", make("fog", severity=2)),
        ("gaussian_noise=.1", make("gaussian_noise", 0.1)),
        ("rotation=1e+1", make("rotation", 10)),
        ("tint = 1, hue=random, saturation=0.2", make("tint", 1, saturation=0.2)),
        ("brightness=-0.2 + shake@1", compose(make("brightness", -0.2), make("shake", severity=1))),
        ("robustness_toys:shifted=0.5", SHIFTED.with_strength(0.5)),
    ],
)
def test_a_perturbation_is_named_in_one_word(text, meant):
    assert parse_perturbation(text).perturbation == meant


def test_a_change_takes_values_of_any_type():
    assert parse_change("a=1,b=[1, 2],c=wet,d=true").env == {"a": 1, "b": [1, 2], "c": "wet", "d": True}


@given(st.lists(st.sampled_from(["fog", "tint", "hue", "strength", "=", "@", ",", "+", "1", "0.5", "nan", " "])))
def test_any_words_give_a_condition_or_a_message(words):
    for parse in (parse_perturbation, parse_change):
        with suppress(InputError):
            assert parse("".join(words)).description


def test_the_built_in_suites():
    pong = describe("ALE/Pong-v5")

    def names(suite, env=pong):
        return [condition.name for condition in assemble(suite, env=env).conditions]

    assert names(None) == ["easy", "moderate", "difficult"]
    assert {name.split("@")[0] for name in names("camera")} == {"shift", "zoom", "rotation", "shake"}
    assert {"mode=1", "difficulty=3", "sticky_actions=0.5", "frame_skip=2"} < set(names("transfer"))
    assert {name for part in ("paper", "camera", "timing", "transfer") for name in names(part)} < set(names("full"))
    assert set(names("full")) - set(names("full", None)) == set(names("transfer"))
    assert {f"{name}@3" for name in CATALOGUE} < set(names("full"))
    with pytest.raises(InputError, match="a recording has none"):
        names("transfer", None)


def test_the_manuals_suite_and_words_are_valid(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[1] / "docs" / "suites.md").read_text("utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rig.py").write_text("def glare(frame, rng, strength):\n    return frame\n")
    path, words = written(tmp_path, re.search(r"```toml\n(.*?)```", manual, re.S)[1]), r"`--perturb (\S+)`"
    assert len(assemble(path, re.findall(words, manual), imported=frozenset({"rig"})).conditions) == 8 + 6
    del sys.modules["rig"]
