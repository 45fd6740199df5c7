"""Files that earlier code wrote still open. Add a sample for each new format or version, and never remake one."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from robustness_toys import status_of
from toys import CUE_SPEC, noise

import attnpolicy
from attnpolicy.explain.run import Explanation
from attnpolicy.recordings import open_recording
from attnpolicy.robustness.compare import Comparison, compare
from attnpolicy.robustness.journal import Journal
from attnpolicy.robustness.replay import replay
from attnpolicy.robustness.report import Report
from attnpolicy.robustness.suite_files import read_suite
from attnpolicy.training.before_after import Hardening
from attnpolicy.training.sweep_files import read_sweep
from attnpolicy.training.sweep_results import read_result
from attnpolicy.training.sweep_summary import Summary

SAMPLES = Path(__file__).parent / "samples"
CONDITIONS = ["gaussian_noise=0.01", "gaussian_noise=0.02", "lag", "slippery"]


def stored(kind, name):
    return kind.from_json((SAMPLES / name).read_bytes(), name)


def values(path):
    episode = attnpolicy.load(path).episode()
    return np.array([episode.act(noise(seed)).values for seed in range(5)])


def test_a_policy_file_takes_the_actions_in_its_recording():
    policy, recording = attnpolicy.load(SAMPLES / "policy.onnx"), open_recording(SAMPLES / "recording.npz")
    assert (policy.spec, policy.version) == (CUE_SPEC, "eb5f4f2e0fd3f4ab")
    assert recording.starts == {0, 11, 22, 33, 44} and recording.rewards.tolist() == [0, *[1] * 10] * 5
    actions = [policy.episode().act(frame).action for frame in recording.frames()]
    assert actions == np.load(SAMPLES / "recording.npz")["actions"].tolist()


@pytest.mark.parametrize(
    ("name", "recipe", "steps"),
    [("run", "quick", 400), ("run-doad", "quick-doad", 200), ("run-unreal", "attentive-unreal", 200)],
)
def test_a_run_folder_exports_its_weights_and_resumes(tmp_path, name, recipe, steps):
    run, wanted = shutil.copytree(SAMPLES / name, tmp_path / name), values(SAMPLES / name / "policy.onnx")
    assert status_of("export", run, "-o", tmp_path / "again.onnx") == 0
    np.testing.assert_allclose(values(tmp_path / "again.onnx"), wanted, atol=1e-4)
    assert status_of("train", recipe, "--env", "Cue-v0", "--out", run, "--resume", "--steps", steps + 200) == 0
    assert attnpolicy.load(run / "policy.onnx").spec.provenance.steps == steps + 200
    assert np.abs(values(run / "policy.onnx") - wanted).max() > 1e-3


def test_a_suite_file():
    suite = read_suite(SAMPLES / "suite.toml")
    assert (suite.name, suite.threshold, suite.episodes) == ("sample", 0.8, 6)
    assert [condition.name for condition in suite.conditions] == CONDITIONS


@pytest.mark.parametrize(("name", "failed"), [("report.json", "lag"), ("report-recorded.json", "delayed_frames=1")])
def test_a_report_is_drawn_again_and_compared(tmp_path, name, failed):
    report = stored(Report, name)
    assert (report.verdict, report.worst_first[0].name) == ("fail", failed)
    assert report.worst_first[0].case.summary in report.write(tmp_path).read_text(encoding="utf-8")
    assert compare(SAMPLES / name, tmp_path).verdict == "pass"


@pytest.mark.parametrize("name", ["case.json", "case-recorded.json"])
def test_a_case_replays_exactly(monkeypatch, name):
    monkeypatch.chdir(SAMPLES)
    replayed = replay(name)
    assert replayed.fails and replayed.exact and replayed.same_policy


def test_a_journal(tmp_path):
    journal = Journal(Path(shutil.copy(SAMPLES / "unfinished.jsonl", tmp_path)))
    outcomes = journal.outcomes("5f3d55ceeff45f2b7270aad154751027")
    assert {seed: (outcome.score, outcome.steps) for seed, outcome in outcomes.items()} == {1: (10, 10), 2: (10, 10)}


def test_a_comparison_and_an_explanation():
    assert [row.condition for row in stored(Comparison, "comparison.json").rows] == ["clean", *CONDITIONS]
    assert [row.kind for row in stored(Explanation, "explain.json").maps][:3] == ["attention", "perturbation", "sarfa"]


def test_a_hardening_run_and_its_report(tmp_path):
    assert status_of("export", SAMPLES / "run-student", "-o", tmp_path / "again.onnx") == 0
    np.testing.assert_allclose(values(tmp_path / "again.onnx"), values(SAMPLES / "run-student/policy.onnx"), atol=1e-4)
    report = stored(Hardening, "hardening.json")
    assert (len(report.rows("trained")), len(report.rows("held out")), report.clean.teacher_returns) == (
        7,
        10,
        (10,) * 6,
    )


def test_a_sweep_finds_its_run_done():
    [run] = read_sweep(SAMPLES / "sweep.toml", imports=["toys"]).runs
    assert np.mean(read_result(SAMPLES, run.plan).evaluations[100]) == 3.5
    assert [(agent.name, agent.iqm) for agent in stored(Summary, "sweep.json").agents] == [("no mask", 3.5)]
