import json
import re
import shlex
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from robustness_toys import SHIFTED, Forgetful, Lagging, brightest, cue, cue_frames, status_of
from toys import CUE_SPEC, Recorder, noise, serving

import attnpolicy
from attnpolicy import InputError
from attnpolicy.functions import FunctionPolicy
from attnpolicy.local import LocalPolicy
from attnpolicy.pictures import write_video
from attnpolicy.recordings import open_recording
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import during
from attnpolicy.robustness.replay import replay
from attnpolicy.robustness.suites import condition


def saved(folder, frames, **more):
    np.savez_compressed(folder / "frames.npz", frames=frames, **more)
    return folder / "frames.npz"


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("recording"), cue_frames(200))


def test_agreement_is_counted_judged_and_not_called_a_score(recording, tmp_path):
    extras = ["gaussian_noise=0.02", during(SHIFTED, 50, 149), condition(SHIFTED, name="lenient", threshold=0)]
    report = run_suite(cue(), perturb=extras, frames=recording, out=tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())["conditions"]
    assert [(c["frames"], c["agreement"], c["retention"]) for c in stored] == [(200, a, None) for a in (1, 1, 0.5, 0)]
    assert [c["verdict"] for c in stored] == ["pass", "pass", "fail", "pass"]
    half = report.conditions[2]
    assert half.interval[1] - half.interval[0] > 0.4  # one long stretch, where 200 independent frames would give 0.14
    assert half.value_given_up > 0 and half.attention_drift > report.conditions[1].attention_drift > 0
    frames = sorted(moment.frame for moment in half.moments)
    assert frames[0] >= 50 and frames[-1] <= 149 and min(np.diff(frames)) >= 30
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Agreement is not a score" in page and half.moments[0].picture in page


def test_perturbing_on_several_threads_changes_nothing(recording, monkeypatch):
    def results():
        extras = ["gaussian_noise@5", "delayed_frames=2", "shake@4", "tint", "occlusion@5"]
        return run_suite(cue(), perturb=extras, frames=recording, cases=0).conditions

    in_turn = results()
    monkeypatch.setattr("attnpolicy.robustness.screening.LARGE", 0)
    assert results() == in_turn and min(condition.agreement for condition in in_turn) < 1


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("colour", ["grey", "rgb"])
def test_the_network_gets_the_bytes_that_it_would_get_live(tmp_path, resize, colour):
    spec = CUE_SPEC.changed(frames=CUE_SPEC.frames.changed(resize=resize, colour=colour, padding="zeros"))
    frames, live, replayed = [noise(seed, 45, 80) for seed in range(12)], Recorder(spec), Recorder(spec)
    for part in (frames[0:5:2], frames[5::2]):
        episode = LocalPolicy("", live).episode()
        for frame in part:
            episode.act(frame)
    path = saved(tmp_path, frames, episode_starts=np.arange(12) == 5)
    run_suite(LocalPolicy("", replayed), perturb="fog", frames=path, every=2, cases=0)
    assert np.array_equal(replayed.seen[::2], live.seen)


def test_a_served_policy_gives_the_same_report(recording):
    options = {"perturb": ["gaussian_noise=1", "delayed_actions=1"], "frames": recording, "max_steps": 40}
    with serving({"cue": Recorder()}) as address, attnpolicy.connect(address) as policy:
        served = run_suite(policy, **options)
    assert served.conditions == run_suite(cue(), **options).conditions and served.conditions[2].case


@pytest.mark.parametrize(
    ("policy", "lag"), [(cue(), 0), (LocalPolicy("", Lagging()), 1), (FunctionPolicy(brightest), 0)]
)
def test_a_failure_shrinks_to_one_frame_and_replays_exactly(recording, policy, lag):
    report = run_suite(policy, perturb=during(SHIFTED, 140, 199), frames=recording, threshold=1)
    case = report.conditions[1].case
    assert case.perturbation.window == (case.recording.frame - lag,) * 2 and 0.3 <= case.perturbation.strength < 0.31
    again = replay(case, policy, own=[SHIFTED])
    assert again.fails and again.exact


def test_a_case_says_when_its_recording_is_another(recording, tmp_path):
    case = run_suite(cue(), perturb=during(SHIFTED, 100, 199), frames=recording, threshold=1).conditions[1].case
    assert not replay(case, cue(), own=[SHIFTED], frames=saved(tmp_path, cue_frames(200, seed=1))).exact
    with pytest.raises(InputError, match="has no frame"):
        replay(case, cue(), own=[SHIFTED], frames=saved(tmp_path, cue_frames(20)))


def test_a_masked_action_and_a_name_that_is_not_utf_8_still_give_a_report(recording, tmp_path):
    class Masking(Forgetful):
        def run(self, *arguments):
            values, *rest = super().run(*arguments)
            return np.where(values == values.max(axis=1, keepdims=True), values, -np.inf), *rest

    run_suite(LocalPolicy("caf\udce9", Masking()), perturb=SHIFTED, frames=recording, max_steps=20, out=tmp_path)
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["policy"] == "caf\udce9" and 1e38 < stored["conditions"][1]["value_given_up"] < np.inf


def test_limits_are_found_on_a_recording(recording):
    [limit] = run_suite(cue(), perturb=SHIFTED, frames=recording, max_steps=60, find_limit=True, cases=0).limits
    assert limit.holds < 0.3 <= limit.breaks <= limit.holds + 0.02


def test_neither_a_still_scene_nor_a_blind_policy_passes(recording, tmp_path):
    stills = cue_frames(6).repeat(50, axis=0) + np.random.default_rng(0).integers(4, size=(300, 36, 48, 3), dtype="u1")
    report = run_suite(cue(), perturb="darkness=0.1", frames=saved(tmp_path, stills))
    assert (report.verdict, report.conditions[1].agreement) == ("inconclusive", 1)
    blind = run_suite(FunctionPolicy(lambda frame: 0), perturb="darkness=0.1", frames=recording)
    assert blind.verdict == "inconclusive" and "on every frame" in blind.conditions[0].reason


def test_many_conditions_take_several_passes_with_the_same_result(recording):
    many = run_suite(cue(), "full", frames=recording, max_steps=12, cases=0)
    [last] = run_suite(cue(), perturb=many.conditions[-1].name, frames=recording, max_steps=12, cases=0).conditions[1:]
    assert len(many.conditions) > 33 and many.conditions[-1] == last


def test_memory_does_not_grow_with_the_recording(tmp_path):
    path = saved(tmp_path, cue_frames(240).repeat(8, 1).repeat(8, 2))

    def peak(frames):
        tracemalloc.start()
        run_suite(LocalPolicy("", Forgetful()), perturb="darkness=1", frames=path, max_steps=frames, cases=0)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(240) < peak(80) + 8e6  # the frames between them take 53 MB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"perturb": condition(env={"prize": 2})}, "a recording has none"),
        ({"episodes": 3}, "no --episodes"),
        ({"every": 0}, "1 or more"),
        ({"frames": "absent.mp4"}, "absent.mp4"),
        ({"perturb": lambda frame, rng: frame[1:]}, "Keep it"),
    ],
)
def test_mistakes_are_refused_and_leave_no_thread(recording, options, message):
    before = set(threading.enumerate())
    with pytest.raises(InputError, match=message):
        run_suite(cue(), **{"frames": recording} | options)
    assert set(threading.enumerate()) <= before


def test_play_records_every_game_losslessly(cue_file, tmp_path):
    assert status_of("play", cue_file, "--episodes", 3, "--record", tmp_path / "games.npz") == 0
    recording = open_recording(tmp_path / "games.npz")
    assert recording.starts == {0, 11, 22} and recording.rewards.sum() == 30
    assert np.array_equal(list(recording.frames())[12:22], cue_frames(10, seed=1))


def test_the_guide_runs_as_written(cue_file, tmp_path, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs" / "recordings.md").read_text("utf-8")
    frames = cue_frames(150).repeat(2, 1).repeat(2, 2)
    write_video(tmp_path / "drive.mp4", iter(frames), 30)
    (tmp_path / "photos").mkdir()
    for number, frame in enumerate(frames[:60]):
        Image.fromarray(frame).save(tmp_path / "photos" / f"frame{number}.png")
    (tmp_path / "robot.toml").write_text(re.search(r"```toml\n(.*?)```", guide, re.S)[1])
    cue_file.rename(tmp_path / "robot.onnx")
    commands = re.findall(r"^attnpolicy (.*?)(?: +#.*)?$", guide, re.M)
    monkeypatch.chdir(tmp_path)
    statuses = [0, 0, 1, 1, 0, 0]
    for command, status in zip(commands, statuses, strict=True):
        words = shlex.split(command)
        if words[0] == "replay":
            words[1] = next(tmp_path.glob(re.sub(r"-\w+\.json", "-*.json", words[1])))
        assert status_of(*words) == status, command
    assert (tmp_path / "failure.gif").exists()
