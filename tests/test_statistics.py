import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from attnpolicy.robustness.statistics import MAX_BLOCKS, Series, judge, judge_agreement, judge_clean, worst


def test_with_steady_clean_play_and_no_skew_the_interval_is_students():
    perturbed = np.array([8, 12, 10, 14, 6.0])
    judgement = judge(perturbed, [20] * 5, [-20] * 5, 0.9)
    assert judgement.figure == 0.75
    students = stats.ttest_1samp((perturbed + 20) / 40, 0).confidence_interval()
    assert judgement.interval == pytest.approx(students, abs=1e-6)
    verdicts = [judge(perturbed, [20] * 5, [-20] * 5, threshold).verdict for threshold in (0.6, 0.75, 0.9)]
    assert verdicts == ["pass", "inconclusive", "fail"]
    assert (worst(verdicts), worst(verdicts[:2]), worst(verdicts[:1])) == ("fail", "inconclusive", "pass")


def at_the_threshold(episodes, spread, collapse_to=None, trials=1500):
    """The shares of passes and of failures for a policy that truly keeps 90%."""
    rng, verdicts = np.random.default_rng(0), []
    for _ in range(trials):
        level = 0.9
        if collapse_to is not None:
            level = np.where(rng.random(episodes) < 0.1, collapse_to, 1 - collapse_to / 9)
        perturbed, clean = rng.normal(level, spread, episodes), rng.normal(1, spread, episodes)
        verdicts.append(judge(perturbed, clean, rng.normal(0, 0.03, episodes), 0.9).verdict)
    return verdicts.count("pass") / trials, verdicts.count("fail") / trials


@pytest.mark.parametrize(("episodes", "spread"), [(25, 0.02), (25, 0.2), (5, 0.1)])
def test_on_bell_shaped_returns_at_most_5_in_100_pass_or_fail_falsely(episodes, spread):
    assert all(0.01 < share <= 0.05 for share in at_the_threshold(episodes, spread))


@pytest.mark.parametrize(
    ("episodes", "spread", "collapse_to"), [(25, 0, 0), (25, 0.05, 0), (25, 0.05, 0.5), (32, 0.02, 0), (50, 0, 0)]
)
def test_when_one_episode_in_ten_collapses_at_most_10_in_100_pass_falsely(episodes, spread, collapse_to):
    passes, failures = at_the_threshold(episodes, spread, collapse_to)
    assert passes <= 0.10 and failures <= 0.05


@given(st.lists(st.tuples(*[st.integers(-21, 21)] * 3), min_size=1, max_size=8), st.sampled_from([1e-3, 1, 1e6]))
def test_retention_lies_in_its_interval_or_has_neither(rows, scale):
    perturbed, clean, random = np.array(rows).T * scale
    judgement = judge(perturbed, clean, random, 0.9)
    if judge_clean(clean, random).verdict == "pass":
        assert judgement.interval[0] - 1e-6 <= judgement.figure <= judgement.interval[1] + 1e-6
        assert judge(clean, clean, random, 1).verdict == "pass"
    else:
        assert judgement[::2] == ("inconclusive", None) and judgement.interval is None


def test_a_policy_no_better_than_random_play_never_passes():
    assert judge_clean([-21, -21, -21], [-20, -20, -20]).verdict == "fail"
    assert judge_clean([-21, -19, -20], [-20, -20, -20]).verdict == "inconclusive"


def series(answers):
    made = Series()
    for answer in np.asarray(answers).tolist():
        made.add(answer)
    return made


def test_for_independent_frames_the_interval_is_close_to_wilsons():
    answers = np.random.default_rng(0).random(2000) < 0.8
    wilson = stats.binomtest(answers.sum(), 2000).proportion_ci(method="wilson")
    assert judge_agreement(series(answers), 2000, 0.9).interval == pytest.approx(wilson, abs=0.004)


def test_when_neighbouring_frames_are_alike_the_interval_still_covers_the_truth():
    rng, ours, naive = np.random.default_rng(0), [], []
    for _ in range(300):
        answers = np.repeat(rng.random(400) < 0.9, rng.geometric(1 / 20, 400))[:4000]
        low, high = judge_agreement(series(answers), 4000, 0.9).interval
        ours.append(low <= 0.9 <= high)
        naive.append(abs(answers.mean() - 0.9) <= 1.96 * (0.09 / 4000) ** 0.5)
    assert np.mean(ours) >= 0.92 and np.mean(naive) < 0.5


def test_perfect_agreement_counts_only_as_much_as_the_recording_varies():
    assert [judge_agreement(series([True] * 1000), count, 0.9).verdict for count in (1, 20, 50)] == [
        "inconclusive",
        "inconclusive",
        "pass",
    ]


def test_a_long_series_is_kept_in_bounded_memory():
    long = series(np.repeat(np.random.default_rng(0).random(500) < 0.5, 100))
    assert len(long._blocks) <= MAX_BLOCKS and long.count == 50_000 and long.worth() == pytest.approx(500, rel=0.3)
