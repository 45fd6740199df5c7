import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import CUE_SPEC, Recorder

from attnpolicy import InputError
from attnpolicy.envs import describe
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.compare import Comparison, compare
from attnpolicy.robustness.compare_statistics import Samples, p_values
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import make
from attnpolicy.robustness.report import ConditionResult, Replayed, Report
from attnpolicy.robustness.scores import human_iqm, human_normalised, iqm, references, rom_id

LUCK = np.random.default_rng(0).normal(10, 5, 25)  # what each seed is worth to any policy
COMMON = {
    "verdict": "pass",
    "policy": "p",
    "suite": "s",
    "threshold": 0.9,
    "spec": CUE_SPEC,
    "seconds": 0,
    "attnpolicy": "0",
}


def result(name, **fields):
    return ConditionResult(name=name, description=name, verdict="pass", reason="", **fields)


def played(seed=0, env="ALE/Pong-v5", seeds=range(25), sigma=0.1, **lifts):
    rng, spec = np.random.default_rng(seed), make("gaussian_noise", sigma).spec
    luck = LUCK[np.array(seeds) % 25]
    conditions = [
        result(
            name, returns=luck + lift + rng.normal(0, 0.5, len(luck)), perturbation=None if name == "clean" else spec
        )
        for name, lift in ({"clean": 0, "noise": 0} | lifts).items()
    ]
    return Report(**COMMON, conditions=conditions, seeds=seeds, random_returns=[-10] * len(luck), env=describe(env))


def recorded(agreement, frames=900):
    interval = (agreement - 0.02, agreement + 0.02)
    conditions = [result("clean", agreement=1), result("noise", agreement=agreement, interval=interval)]
    recording = Replayed(path="data/robot.mp4", frames=frames, every=1, rate=30, seed=0)
    return Report(**COMMON, conditions=conditions, recording=recording)


def worse(comparison):
    return {(row.game, row.condition) for row in comparison.rows if any(cell.regression for cell in row.cells)}


def save(folder, report):
    folder.mkdir(parents=True)
    (folder / "report.json").write_text(report.model_dump_json())
    return folder


def test_only_a_significant_drop_fails():
    assert compare(played(), played()).verdict == compare(played(), played(1)).verdict == "pass"
    assert compare(played(), played(1, clean=3, noise=3)).verdict == "pass"
    comparison = compare(played(), played(1, clean=3, noise=-1))
    assert comparison.verdict == "fail" and worse(comparison) == {("pong", "noise")}
    assert comparison.rows[1].cells[1].change == pytest.approx(-1, abs=0.4)


def test_returns_are_paired_by_seed_and_not_by_place():
    assert compare(played(), played(1, seeds=range(24, 4, -1), noise=-1)).verdict == "fail"
    unpaired = compare(played(), played(1, seeds=range(100, 125), noise=-1))
    assert unpaired.verdict == "pass" and "other seeds" in unpaired.notes[0]
    assert compare(played(), played(1, seeds=range(100, 125), noise=-8)).verdict == "fail"


def test_a_margin_is_a_share_of_the_lead_over_random_play():
    assert compare(played(), played(1, noise=-2), margin=0.05).verdict == "fail"
    assert compare(played(), played(1, noise=-2), margin=0.12).verdict == "pass"


def test_each_further_candidate_is_allowed_for():
    alone = compare(played(), played(1, noise=-0.3)).rows[1].cells[1].p_value
    assert 0 < 2 * alone == compare(played(), played(1, noise=-0.3), played(2)).rows[1].cells[1].p_value


def test_what_cannot_be_tested_is_no_pass():
    few = compare(played(seeds=range(4)), played(seeds=range(4), noise=-20))
    assert few.verdict == "inconclusive" and "too few" in few.gaps[0]
    assert compare(played(seeds=range(5)), played(seeds=range(5), noise=-20)).verdict == "fail"
    assert compare(played(fog=0), played()).verdict == "inconclusive"
    assert compare(played(), played(fog=-9)).verdict == "pass"
    assert compare([played(), played(env="ALE/Boxing-v5")], played()).verdict == "inconclusive"
    both = [played(), played(env="ALE/Boxing-v5", seeds=range(2))]
    assert compare(both, both).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (lambda: played(env="ALE/Boxing-v5"), "about pong, but side 2 is about boxing"),
        (lambda: played(env="PongNoFrameskip-v4"), "sticky_actions is 0.25 and 0"),
        (lambda: played().changed(env=played().env.changed(max_steps=9)), "max_steps is 27000 and 9"),
        (lambda: played(sigma=0.2), "the condition noise"),
        (lambda: recorded(0.9), "robot.mp4"),
        (lambda: played().changed(seeds=(1, 2)), "damaged"),
        (lambda: [played(), played(fog=0)], "not runs of one suite"),
    ],
)
def test_unlike_reports_are_refused(candidate, message):
    with pytest.raises(InputError, match=message):
        compare(played(), candidate())


def test_recordings_are_compared_by_agreement():
    assert compare(recorded(0.9), recorded(0.89)).verdict == "pass"
    assert worse(compare(recorded(0.9), recorded(0.85))) == {("robot.mp4", "noise")}
    with pytest.raises(InputError, match="frames is 900 and 10"):
        compare(recorded(0.9), recorded(0.9, frames=10))


def test_several_runs_are_compared_as_runs():
    def runs(*lifts):
        return [played(at, clean=lift, noise=lift) for at, lift in enumerate(lifts)]

    assert compare(runs(-4, 0, 4, 1, 2), runs(-5, -1, 3, 0, 1)).verdict == "pass"  # within the luck of training
    assert compare(runs(-4, 0, 4, 1, 2), runs(-15, -11, -7, -10, -9)).verdict == "fail"


def test_a_small_drop_in_every_game_adds_up():
    games = [f"ALE/{game}-v5" for game in ("Pong", "Boxing", "Alien", "Amidar", "Hero", "Krull", "Qbert", "Gopher")]
    before = [played(at, game) for at, game in enumerate(games)]
    comparison = compare(before, [played(9 + at, game, noise=-0.2) for at, game in enumerate(games)])
    assert ("all games", "noise") in worse(comparison) and len(worse(comparison)) < 3
    cell = comparison.rows[-1].cells[0]
    means = [
        human_normalised(game, report.conditions[1].returns).mean() for game, report in zip(games, before, strict=True)
    ]
    assert cell.figure == pytest.approx(stats.trim_mean(means, 0.25))
    assert cell.interval[0] < cell.figure < cell.interval[1]


@pytest.mark.parametrize("paired", [True, False])
def test_a_p_value_is_the_exact_permutation_tests(paired):
    before, after = np.random.default_rng(3).normal([[0], [-0.8]], 1, (2, 8))
    kind = "samples" if paired else "independent"
    exact = stats.permutation_test(
        (after, before), lambda a, b: a.mean() - b.mean(), permutation_type=kind, alternative="less", n_resamples=np.inf
    )
    [found], _ = p_values([(["clean"], Samples(before[:, None], after[:, None], paired))])
    assert found["clean"] == pytest.approx(exact.pvalue, abs=0.01)


def test_false_alarms_are_rare_over_many_conditions_and_real_drops_are_caught():
    simulation = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "false_alarms.py"))
    assert simulation["alarms"](400, simulation["collapsing"], conditions=10, before=12, after=12) <= 0.07
    assert simulation["alarms"](40, drop=1.5) > 0.9


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=40))
def test_the_iqm_is_a_trimmed_mean(values):
    assert iqm(np.array(values)) == pytest.approx(stats.trim_mean(values, 0.25), abs=1e-9)


def test_the_bootstrap_resamples_within_games():
    assert human_iqm({"pong": [[14.6]] * 5, "boxing": [[0.1]] * 5}) == (0.5, (0.5, 0.5))
    assert human_iqm({"pong": [[14.6]], "boxing": [[0.1]] * 2})[1] is None
    rng, hits = np.random.default_rng(0), 0
    for _ in range(60):
        games = {game: rng.normal(references()[game].human, 2, (10, 1)) for game in ("pong", "boxing", "tennis")}
        low, high = human_iqm(games)[1]
        hits += low < 1 < high
    assert 50 <= hits < 60


def test_games_are_known_by_any_usual_name():
    names = ("ms_pacman", "Ms. Pac-Man", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4")
    assert {rom_id(name) for name in names} == {"ms_pacman"} and rom_id("Cue-v0") is None and len(references()) == 57


def test_a_table_of_scores_gives_the_iqm(tmp_path):
    (path := tmp_path / "runs.csv").write_text(
        "\ufeffScore, Game\r\n14.6,Pong\r\n\r\n-20.7,pong\r\n6.1,Boxing\r\n9e9,boxing\r\n", "utf-8"
    )
    assert compare(path).rows[-1].cells[0].figure == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("game;score\npong;1", "parted by commas"),
        ("game,score,agent\npong,1,a", "a file of its own"),
        ("game,score\npong,1,032.5", "line 2"),
        ("game,score\npong,nan", "line 2"),
        ("game,seed,score\npong,1,3\nPong,1,4", "repeats the run 1"),
        ("game,score\n", "no scores"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        compare(tmp_path / "runs.csv")


def test_real_reports_show_a_policy_that_noise_breaks():
    class Fragile(Recorder):
        def run(self, observations, attention=False, carried=None):
            noisy = observations[:, -1, :, 0].std(axis=1) > 0.5
            return super().run(np.where(noisy[:, None, None, None], 0, observations).astype(np.uint8), attention)

    sound, fragile = (run_suite(LocalPolicy("cue", model), episodes=8, cases=0) for model in (Recorder(), Fragile()))
    assert worse(compare(sound, fragile)) == {("Cue-v0", "easy")} and compare(fragile, sound).verdict == "pass"


def test_the_command_prints_writes_and_exits(cli, tmp_path):
    old, new = save(tmp_path / "old", played()), save(tmp_path / "[new]" / "pong", played(1, noise=-2)).parent
    output = cli("compare", old, new, "--json", tmp_path / "out.json", status=1)
    assert f"{new} is worse in pong, noise" in output and output.count("WORSE") == 1
    assert Comparison.from_json((tmp_path / "out.json").read_text(), "it").verdict == "fail"
    assert "PASS" in cli("compare", new, old / "report.json")
    assert "could replace a report" in cli("compare", old, "--json", old / "report.json", status=2)
    with pytest.raises(InputError, match="no report at"):
        compare(old, tmp_path / "missing")
