import colorsys
import json
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import CUE_SPEC, Recorder, flat, noise, serving

import attnpolicy
from attnpolicy import InputError
from attnpolicy.envs import describe
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.harness import env_to_test, run_suite
from attnpolicy.robustness.perturbations import GaussianNoise, Tint
from attnpolicy.robustness.report import Report
from attnpolicy.robustness.statistics import judge, judge_clean, worst
from attnpolicy.robustness.suites import PAPER, Condition, Suite
from attnpolicy.spec import EnvSpec


def rng(seed=0):
    return np.random.default_rng(seed)


def test_noise_is_in_the_right_range():
    grey = GaussianNoise(0.04)(flat(128, 210, 160), rng())
    assert grey.mean() == pytest.approx(128, abs=0.5) and grey.std() == pytest.approx(10.2, abs=0.1)
    assert GaussianNoise(0.04)(flat(0, 210, 160), rng()).max() < 60
    assert GaussianNoise(0.04)(flat(255, 210, 160), rng()).min() > 195


def test_noise_is_independent_between_channels_and_frames():
    draws = rng()
    first, second = (GaussianNoise(0.1)(flat(128, 210, 160), draws).reshape(-1, 3) for _ in range(2))
    assert np.abs(np.corrcoef(np.hstack([first, second]).T) - np.eye(6)).max() < 0.03


@given(st.tuples(*[st.integers(0, 255)] * 3), st.floats(0, 1), st.floats(0, 1))
def test_a_tint_sets_hue_and_saturation_and_keeps_value(colour, hue, saturation):
    tinted = Tint(hue, saturation, probability=1)(flat(colour), rng())
    assert tinted[0, 0] == pytest.approx(colorsys.hsv_to_rgb(hue, saturation, max(colour)), abs=0.51)


def test_half_of_the_frames_are_tinted():
    draws, frame = rng(), flat((200, 10, 10))
    assert np.mean([(Tint(0.25)(frame, draws) != frame).any() for _ in range(1000)]) == pytest.approx(0.5, abs=0.05)


@given(st.sampled_from(PAPER.conditions), st.integers(1, 40), st.integers(1, 40), st.integers(0, 1000))
def test_perturbations_keep_shape_and_type_and_leave_the_input_alone(condition, height, width, seed):
    frame = noise(seed, height, width)
    changed = condition.perturbation(frame, rng(seed))
    assert changed.shape == frame.shape and changed.dtype == np.uint8
    assert np.array_equal(frame, noise(seed, height, width))
    assert np.array_equal(changed, condition.perturbation(frame, rng(seed)))


def test_with_steady_clean_play_the_interval_is_students():
    perturbed = np.array([8, 12, 10, 14, 6.0])
    judgement = judge(perturbed, [20] * 5, [-20] * 5, 0.9)
    assert judgement.retention == 0.75
    assert judgement.interval == pytest.approx(stats.ttest_1samp((perturbed + 20) / 40, 0).confidence_interval())
    verdicts = [judge(perturbed, [20] * 5, [-20] * 5, threshold).verdict for threshold in (0.6, 0.75, 0.9)]
    assert verdicts == ["pass", "inconclusive", "fail"]
    assert (worst(verdicts), worst(verdicts[:2]), worst(verdicts[:1])) == ("fail", "inconclusive", "pass")


def test_the_interval_covers_the_truth_95_times_in_100():
    draws = rng()
    judgements = [
        judge(draws.normal(16, 4, 10), draws.normal(20, 3, 10), draws.normal(-20, 1, 10), 0.9) for _ in range(3000)
    ]
    assert np.mean([j.interval[0] <= 0.9 <= j.interval[1] for j in judgements]) == pytest.approx(0.95, abs=0.015)
    assert np.mean([j.verdict == "pass" for j in judgements]) < 0.04


@given(st.lists(st.tuples(*[st.integers(-21, 21)] * 3), min_size=1, max_size=8), st.sampled_from([1e-3, 1, 1e6]))
def test_retention_lies_in_its_interval_or_has_neither(rows, scale):
    perturbed, clean, random = np.array(rows).T * scale
    judgement = judge(perturbed, clean, random, 0.9)
    if judge_clean(clean, random).verdict == "pass":
        assert judgement.interval[0] - 1e-6 <= judgement.retention <= judgement.interval[1] + 1e-6
    else:
        assert judgement[::2] == ("inconclusive", None) and judgement.interval is None


def test_a_policy_no_better_than_random_play_never_passes():
    assert judge_clean([-21, -21, -21], [-20, -20, -20]).verdict == "fail"
    assert judge_clean([-21, -19, -20], [-20, -20, -20]).verdict == "inconclusive"


BLINDING = Suite("blinding", (*PAPER.conditions, Condition("dark", "No light", lambda frame, _: frame * 0)))


def test_the_harness_fails_just_the_condition_that_breaks_the_policy_local_or_served():
    local = run_suite(LocalPolicy("m", Recorder()), BLINDING, episodes=12, seed=3)
    assert [c.verdict for c in local.conditions] == ["pass"] * 4 + ["fail"] and local.verdict == "fail"
    assert local.conditions[0].returns == (10,) * 12 and local.seeds == tuple(range(3, 15))
    assert abs(local.conditions[-1].retention) < 0.3
    with serving({"m": Recorder()}) as address, attnpolicy.connect(address) as policy:
        served = run_suite(policy, BLINDING, episodes=12, seed=3)
    assert served.model_dump(exclude={"seconds"}) == local.model_dump(exclude={"seconds"})


def test_the_order_of_conditions_changes_nothing():
    env = EnvSpec(id="Cue-v0", options={"colour": [20, 20, 20]})  # faint enough for noise to matter
    forward, backward = (
        {c.name: c.returns for c in run_suite(LocalPolicy("", Recorder()), Suite("", order), env=env).conditions}
        for order in (PAPER.conditions, PAPER.conditions[::-1])
    )
    assert forward == backward and len(set(forward.values())) > 2


def test_atari_is_tested_with_sticky_actions_unless_told_otherwise():
    spec = CUE_SPEC.changed(env=describe("PongNoFrameskip-v4"))
    ways = [{}, {"env_id": "ALE/Pong-v5"}, {"env_id": "PongNoFrameskip-v4"}, {"sticky_actions": 0}]
    assert [env_to_test(spec, **way).atari.sticky_actions for way in ways] == [0.25, 0.25, 0, 0]


def test_the_three_files_agree_and_keep_names_as_text(tmp_path):
    name = '<script>alert("x")</script>&\x01'
    report = run_suite(LocalPolicy(name, Recorder()), BLINDING, env=CUE_SPEC.env.changed(max_steps=8), episodes=9)
    page = report.write(tmp_path / "vidéo 图").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "http://" not in page and "https://" not in page
    assert page.count('src="data:image/gif;base64,') == 5 and "9 of 9 episodes were truncated" in page
    stored = (tmp_path / "vidéo 图" / "report.json").read_text(encoding="utf-8")
    assert Report.from_json(stored, "").model_dump() == report.model_dump()
    assert (json.loads(stored)["version"], json.loads(stored)["verdict"]) == (1, "fail")
    [suite] = ElementTree.parse(tmp_path / "vidéo 图" / "junit.xml").getroot()
    assert (suite.get("tests"), suite.get("failures")) == ("5", "1")
    assert [case.get("name") for case in suite if case.find("failure") is not None] == ["dark"]
    assert sorted(path.name for path in (tmp_path / "vidéo 图").iterdir()) == [
        "junit.xml",
        "report.html",
        "report.json",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "papr"}, "Did you mean 'paper'"),
        ({"threshold": 90}, "pass 0.9"),
        ({"episodes": 0}, "1 to 100,000"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**31}, "seed must be"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run_suite(LocalPolicy("", Recorder()), **options)
