import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from robustness_toys import SHIFTED, Lagging, brightest, cue, gate
from toys import CUE_SPEC, Recorder, serving

import attnpolicy
from attnpolicy import InputError
from attnpolicy.envs import describe
from attnpolicy.functions import FunctionPolicy
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.behaviour import DENSE, drift
from attnpolicy.robustness.harness import env_to_test, run_suite
from attnpolicy.robustness.perturbations import during, from_function, make
from attnpolicy.robustness.suites import PAPER, Condition, Suite, condition
from attnpolicy.spec import EnvSpec

BLINDING = Suite("blinding", (*PAPER.conditions, Condition("dark", "No light", lambda frame, _: frame * 0)))


def same(one, other):
    return one.model_dump(exclude={"seconds"}) == other.model_dump(exclude={"seconds"})


def test_the_harness_fails_just_the_condition_that_breaks_the_policy_local_or_served():
    local = run_suite(LocalPolicy("m", Recorder()), BLINDING, episodes=12, seed=3)
    assert [c.verdict for c in local.conditions] == ["pass"] * 4 + ["fail"] and local.verdict == "fail"
    assert local.conditions[0].returns == (10,) * 12 and local.seeds == tuple(range(3, 15))
    assert abs(local.conditions[-1].retention) < 0.3
    with serving({"m": Recorder()}) as address, attnpolicy.connect(address) as policy:
        assert same(run_suite(policy, BLINDING, episodes=12, seed=3), local)


def test_neither_the_order_of_conditions_nor_the_number_of_worlds_changes_anything():
    env = EnvSpec(id="Cue-v0", options={"colour": [20, 20, 20]})  # faint enough for noise to matter
    forward, backward = (
        {c.name: c for c in run_suite(cue(), Suite("", order), env=env, worlds=worlds, episodes=9, cases=0).conditions}
        for order, worlds in ((PAPER.conditions, 16), (PAPER.conditions[::-1], 3))
    )
    assert forward == backward and len({c.returns for c in forward.values()}) > 2


def test_atari_is_tested_with_sticky_actions_unless_told_otherwise():
    spec = CUE_SPEC.changed(env=describe("PongNoFrameskip-v4"))
    ways = [{}, {"env_id": "ALE/Pong-v5"}, {"env_id": "PongNoFrameskip-v4"}, {"sticky_actions": 0}]
    assert [env_to_test(spec, **way).atari.sticky_actions for way in ways] == [0.25, 0.25, 0, 0]


def test_games_that_are_cut_before_anyone_scores_settle_nothing():
    clean = run_suite("pong", Suite("clean", ()), episodes=2, max_steps=5).conditions[0]
    assert clean.verdict == "inconclusive" and "--max-steps" in clean.reason


def test_a_conditions_threshold_comes_before_the_tests_and_that_before_the_suites():
    half = during(SHIFTED, 0, 1)  # 8 of 10, where random play gets a third
    suite = Suite("", (condition(half, name="a"), condition(half, name="b", threshold=0.2)), 0.95, episodes=12)
    reports = [run_suite(cue(), suite, cases=0, **given) for given in ({}, {"threshold": 0.4})]
    assert [[(c.threshold, c.verdict) for c in report.conditions[1:]] for report in reports] == [
        [(0.95, "fail"), (0.2, "pass")],
        [(0.4, "pass"), (0.2, "pass")],
    ]
    assert len(reports[0].seeds) == 12


def test_a_changed_environment_is_judged_against_random_play_there():
    env, changes = gate(length=10, paid=list(range(10))), [{"wage": -50}, {"wage": 50, "sticky_actions": 0.9}]
    _, poorer, stuck = run_suite(cue(), perturb=[condition(env=c) for c in changes], env=env, episodes=12).conditions
    assert (poorer.mean, poorer.retention, poorer.verdict) == (-40, 1, "pass")
    assert stuck.mean > 50 and stuck.verdict == "fail" and min(stuck.random_returns) >= 50
    assert stuck.case.perturbation is None and stuck.case.trace.perturbed < stuck.case.game.floor


def test_disagreement_value_and_drift_come_from_the_same_run():
    extras = [during(SHIFTED, 2, 4), SHIFTED.with_strength(0.1), make("delayed_actions", 1)]
    clean, wrong, unharmed, late = run_suite(cue(), perturb=extras, episodes=10, cases=0).conditions
    assert clean.disagreement is None and wrong.disagreement == pytest.approx(0.3)
    square = 8 * 8 * (200 - 11) / 255 / (36 * 16)  # its share of a column's brightness
    assert wrong.value_given_up == pytest.approx(0.3 * square, rel=0.02)
    assert 0.1 < wrong.attention_drift < 0.15
    assert (unharmed.disagreement, unharmed.value_given_up, unharmed.attention_drift) == (0, 0, 0)
    assert late.disagreement == pytest.approx(1 - late.mean / 10) and late.attention_drift == 0


@pytest.mark.parametrize("recurrent", [False, True])
def test_long_games_are_compared_on_whole_clean_stacks_and_weighted_evenly(recurrent):
    class Oldest(Recorder):
        def run(self, observations, attention=False, carried=None):
            return super().run(observations[:, :1], attention)

    policy, length = LocalPolicy("", Lagging() if recurrent else Oldest()), DENSE + 230
    extras = [SHIFTED.with_strength(0.1), during(SHIFTED, DENSE - 3, length)]
    _, unharmed, late = run_suite(policy, perturb=extras, env=gate(length=length), episodes=1).conditions
    assert unharmed.disagreement == 0 and late.disagreement == pytest.approx(230 / length, abs=0.01)


def test_a_function_has_no_values_and_no_map():
    result = run_suite(FunctionPolicy(brightest, "Cue-v0"), perturb=SHIFTED, episodes=4).conditions[1]
    assert (result.disagreement, result.value_given_up, result.attention_drift) == (1, None, None)
    assert result.verdict == "fail" and result.case


@given(st.integers(0, 1000), st.floats(0, 1))
def test_drift_is_a_share_and_ignores_the_maps_scale(seed, scale):
    one, other = np.random.default_rng(seed).random((2, 5, 7), np.float32)
    assert 0 <= drift(one, other * np.float32(scale)) <= 1 and drift(one, one / 2) < 1e-6
    assert drift(one * (one > 0.5), one * (one <= 0.5)) == pytest.approx(1)


def test_the_limit_is_found_where_the_policy_breaks():
    extras = [SHIFTED, SHIFTED.with_strength(0.5), "delayed_frames=4", "tint=0.5,hue=0.25", "brightness=-0.1"]
    report = run_suite(cue(), perturb=extras, episodes=6, find_limit=True, cases=0)
    own, delay, tint, dimming = report.limits
    assert own.holds < 0.3 <= own.breaks <= own.holds + 0.02
    assert all((point.figure == 1) == (point.strength < 0.3) for point in own.points)
    assert (delay.holds, delay.breaks) == (0, 1) and (tint.holds, tint.breaks) == (1, None)
    assert dimming.breaks < dimming.holds < -0.5 and "Holds all the way to 1" in tint.summary


class Stop(Exception):
    pass


def played(policy, out, stop_after=None, **options):
    """Run a test, or a part of it, and return its report and the number of games that it played."""
    ended = []

    def watch(steps):
        ended.extend(step for step in steps if step.last)
        if stop_after and len(ended) >= stop_after:
            raise Stop

    try:
        return run_suite(policy, "paper", **{"episodes": 4, "worlds": 4} | options, out=out, watch=watch), len(ended)
    except Stop:
        return None, len(ended)


def test_an_interrupted_test_goes_on_to_the_same_report(tmp_path):
    whole, games = played(cue(), None)
    assert (games, played(cue(), tmp_path, stop_after=8)[1]) == (20, 8)
    with (tmp_path / "unfinished.jsonl").open("ab") as journal:
        journal.write(b'\n{"version":1,"key":"cut sho\xff')
    assert played(cue(), tmp_path, stop_after=4)[1] == 4
    resumed, games = played(cue(), tmp_path)
    assert games == 8 and same(resumed, whole) and all(c.picture for c in resumed.conditions)
    assert json.loads((tmp_path / "report.json").read_text())["verdict"] == "pass"
    assert played(cue(), tmp_path)[1] == 20  # a finished test leaves nothing to go on from


@pytest.mark.parametrize(
    ("version", "options"),
    [("2", {}), ("1", {"max_steps": 5}), ("1", {"seed": 100}), ("1", {"env": gate()}), ("1", {"resume": False})],
)
def test_episodes_of_another_version_or_setting_are_not_reused(tmp_path, version, options):
    played(cue(), tmp_path, stop_after=8)
    assert played(cue(version), tmp_path, **options)[1] == 20


def test_another_test_in_the_same_folder_leaves_the_unfinished_episodes(tmp_path):
    played(cue(), tmp_path, stop_after=8)
    played(cue("2"), tmp_path)
    assert played(cue(), tmp_path)[1] == 12 and not (tmp_path / "unfinished.jsonl").exists()


def test_a_function_has_no_version_and_so_starts_afresh(tmp_path):
    played(FunctionPolicy(brightest, "Cue-v0"), tmp_path, stop_after=8)
    assert played(FunctionPolicy(brightest, "Cue-v0"), tmp_path)[1] == 20


def test_memory_holds_only_the_figures_of_finished_episodes():
    def peak(episodes):
        tracemalloc.start()
        run_suite(cue(), perturb="darkness=0.1", episodes=episodes, env=gate(length=2, paid=[0, 1]))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _, few, many = peak(2), peak(20), peak(220)
    assert (many - few) / (3 * 200) < 500  # bytes a game, where one frame takes 5,184


def broken(frame, rng):
    return frame / 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"suite": "papr"}, "Did you mean 'paper'"),
        ({"threshold": 90}, "pass 0.9"),
        ({"threshold": float("nan")}, "pass 0.9"),
        ({"episodes": 0}, "1 to 100,000"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**31}, "seed must be"),
        ({"worlds": 0}, "--worlds"),
        ({"every": 2}, "for a recording"),
        ({"suite": "paper", "perturb": condition(env={"prise": 2})}, "prise"),
        ({"suite": "paper", "perturb": from_function(broken)}, "float64 pixels"),
        ({"perturb": [lambda frame, rng: frame, lambda frame, rng: ~frame]}, "Two conditions"),
    ],
)
def test_bad_settings_are_refused_before_any_play(options, message):
    model = Recorder()
    with pytest.raises(InputError, match=message):
        run_suite(LocalPolicy("", model), **options)
    assert not model.batches


def test_episodes_under_edited_code_are_not_reused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = tmp_path / "edited_rig.py"
    source.write_text("def glare(frame, rng):\n    return frame\n")
    own = {"perturb": ["edited_rig:glare", lambda frame, rng: frame]}
    played(cue(), tmp_path, stop_after=24, **own)
    assert played(cue(), tmp_path, **own)[1] == 4 + 4  # random play, and the closure's again
    played(cue(), tmp_path, stop_after=24, **own)
    source.write_text("def glare(frame, rng):\n    return frame // 2\n")
    assert played(cue(), tmp_path, **own)[1] == 4 + 4 + 4
