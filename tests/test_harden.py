"""`harden`: its mixture, its student, and the command from start to end."""

import json

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import CUE_SPEC, Cue, Recorder, serving, write_cue_policy
from training_toys import CPU, Recording, Stop

import attnpolicy
from attnpolicy.envs import open_worlds
from attnpolicy.errors import InputError
from attnpolicy.functions import FunctionPolicy
from attnpolicy.recordings import write_recording
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import CATALOGUE, compose, from_function, make
from attnpolicy.robustness.suites import Condition, Suite
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import FrameSpec
from attnpolicy.training import mixture
from attnpolicy.training.before_after import Hardening, judge_clean_play
from attnpolicy.training.distiller import Distiller, asking
from attnpolicy.training.harden import failed_in, harden
from attnpolicy.training.mixture import Mixture
from attnpolicy.training.recipes import STUDENT
from attnpolicy.training.student import Steadier

SMALL = [
    "frames.height=24",
    "frames.width=32",
    "frames.stack=1",
    "network.hidden=32",
    "worlds=16",
    "replay=4000",
    "updates=2",
    "batch=32",
    "learning_rate=0.004",
    "average_rate=0.1",
]
FRAMES = FrameSpec(height=48, width=64, stack=1)


def picture():
    blurred = cv2.resize(
        np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8), (64, 48), None, 0, 0, cv2.INTER_CUBIC
    )
    return np.dstack([blurred] * 3)


def told(truth):
    """A steadier that makes the right guess."""
    steadier = Steadier(FRAMES).requires_grad_(False)
    steadier.guess[-1].bias.copy_(torch.tensor([*truth[:6], truth[6] - 0.5]))
    return steadier


@given(st.integers(0, 2**32))
def test_the_truth_about_a_spell_undoes_its_movement_and_its_negative(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            mixture,
            "GROUPS",
            [
                (0.6, members)
                for _, members in mixture.GROUPS
                if members[0].name in ("shift", "zoom", "rotation", "stretch")
            ],
        )
        patch.setattr(mixture, "NEGATIVE", 0.5)
        frame, truth = Mixture(np.random.default_rng(seed)).show(picture())
    steadied = told(truth).steady(torch.from_numpy(frame[None, None, ..., 0].copy()))[0][0, 0].numpy()
    assert (
        np.abs(steadied - picture()[..., 0])[16:32, 22:42].mean() < 4
    )  # two resamplings blur a little; a pixel off gives 10


def test_the_map_is_laid_back_on_the_frame_as_it_came():
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[10:14, 40:44] = 255
    moved, truth = Mixture(np.random.default_rng(0), [make("rotation", 20)], 1).show(frame)
    stack = torch.from_numpy(moved[None, None, ..., 0].copy())
    seen = told(truth).around(lambda steadied: (None, steadied[:, 0]), stack)[1][0].numpy()
    assert (
        np.corrcoef(seen.ravel(), moved[..., 0].ravel())[0, 1]
        > 0.95
        > np.corrcoef(seen.ravel(), frame[..., 0].ravel())[0, 1]
    )


def test_the_mixture_leaves_the_held_out_families_alone_and_knows_nothing_of_own_functions():
    assert {p.kind.family for _, group in mixture.GROUPS for p in group} == {*mixture.FAMILIES, "mixture"}
    flipped = from_function(lambda frame, rng: frame[::-1])
    assert np.isnan(Mixture(np.random.default_rng(0), [flipped], 1).show(picture()).truth).all()


@pytest.mark.parametrize(
    ("student", "verdict"), [((10, 11, 9, 10), "pass"), ((5, 6, 4, 6), "fail"), ((14, 2, 13, 3), "inconclusive")]
)
def test_clean_play_is_worse_only_when_that_is_shown(student, verdict):
    assert judge_clean_play((10, 10, 9, 11), student, (0, 1, 0, 1)).verdict == verdict


def test_a_recorded_round_replays_like_the_code():
    ends = []
    for recorded in (False, True):
        torch.manual_seed(0)
        recipe = STUDENT.changed(frames=FrameSpec(height=16, width=16), worlds=4, replay=400, steps=80)
        learner = Distiller(recipe, 3, CPU, asking(attnpolicy.local.LocalPolicy("", Recorder())))
        actor = learner.actor(CUE_SPEC.changed(frames=recipe.frames), np.random.default_rng(0), 0)
        with open_worlds(CUE_SPEC.env, 4) as worlds:
            for row, steps in zip(range(14), rollout(actor, worlds, map(Game, range(99))), strict=False):
                learner.observe(steps, 4 * row)
                learner.settle()
                if row == 3:
                    with Recording() as recording:
                        learner._learn()
                    learner._learn = recording.replay if recorded else learner._learn
        ends.append(learner.tensors())
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def by_level(frame):
    """Plays Cue perfectly, but only at its exact brightness."""
    return int((frame[..., 0] == 200).reshape(36, 3, 16).sum(axis=(0, 2)).argmax())


def upside_down(frame, rng):
    return frame[::-1]


def test_a_brittle_function_is_mended_on_what_failed_across_a_resume(tmp_path):
    teacher, output = FunctionPolicy(by_level, "Cue-v0"), tmp_path / "new" / "<b>robust.onnx"
    suite = Suite("own", (Condition("<i>dim", "", make("darkness", 0.3)), Condition("flip", "", upside_down)))
    assert run_suite(teacher, suite, episodes=10, cases=0, out=tmp_path / "report").verdict == "fail"
    options = {"from_report": tmp_path / "report", "steps": 6400, "assignments": SMALL, "episodes": 6}
    stop = Stop(1600)
    assert harden(teacher, output, watcher=stop, stop=stop.event, **options) is None and not output.exists()
    with pytest.raises(InputError, match="--resume"):
        harden(teacher, output, **options)
    with pytest.raises(InputError, match="conditions was"):
        harden(teacher, output, resume=True, **options | {"from_report": None})
    result = harden(teacher, output, resume=True, **options)
    rows = {row.before.name: row for row in result.rows("trained")}
    assert result.clean.verdict == "pass" and "flip" not in result.groups
    for name in ("<i>dim", "easy"):
        assert rows[name].before.retention < 0.7 and rows[name].after.retention > 0.9
    held_out = {name.partition("@")[0] for name, group in result.groups.items() if group == "held out"}
    assert held_out == {kind.name for kind in CATALOGUE.values() if kind.family in ("optics", "scene")}
    folder = tmp_path / "new" / "<b>robust-hardening"
    assert (
        Hardening.from_json((folder / "hardening.json").read_bytes(), "").student.conditions[1].returns
        == rows["<i>dim"].after.returns
    )
    page = (folder / "hardening.html").read_text()
    assert (
        "&lt;i&gt;dim" in page
        and "<i>" not in page
        and "<b>robust" not in page
        and (folder / "before-after.gif").exists()
    )
    assert str(tmp_path).encode() not in output.read_bytes() and attnpolicy.load(output).spec.attention


def test_a_served_teacher_is_learned_from_a_recording_alone(tmp_path):
    world = Cue()
    with write_recording(tmp_path / "seen.npz") as recorder:
        for at in range(300):
            recorder.add(world.reset(seed=at)[0], start=at % 50 == 0)
    with serving({"cue": Recorder(CUE_SPEC.changed(env=None))}) as address:
        result = harden(
            f"grpc://{address}", tmp_path / "r.onnx", frames=tmp_path / "seen.npz", steps=3200, assignments=SMALL
        )
    assert result.clean.verdict == "pass" and result.clean.kept > 0.95 and result.student.recording.frames == 60
    assert (
        attnpolicy.load(tmp_path / "r.onnx").spec.env is None
        and address.encode() not in (tmp_path / "r.onnx").read_bytes()
    )


def test_a_student_that_plays_worse_exits_1_and_the_original_is_never_touched(tmp_path, cli):
    original = write_cue_policy(tmp_path / "cue.onnx")
    before = original.read_bytes()
    (tmp_path / "link.onnx").symlink_to(original)
    for output in (original, tmp_path / "link.onnx"):
        with pytest.raises(InputError, match="the original"):
            harden(original, output)
    settings = [word for setting in SMALL for word in ("--set", setting)]
    options = "--steps", 16, "--episodes", 3, "--suite", "timing", "--env", "toys:Cue-v0"
    said = cli("harden", original, "-o", tmp_path / "r.onnx", *options, *settings, status=1)
    assert "Clean play got worse" in said and original.read_bytes() == before
    groups = json.loads((tmp_path / "r-hardening" / "hardening.json").read_text())["groups"]
    assert (groups["dropped_frames@1"], groups["delayed_actions@1"]) == ("trained", "held out")


def test_a_report_with_nothing_to_learn_from_is_refused(tmp_path):
    teacher = FunctionPolicy(by_level, "Cue-v0")
    with pytest.raises(InputError, match="There is no report"):
        failed_in(tmp_path, [], frozenset())
    run_suite(teacher, perturb=upside_down, episodes=10, out=tmp_path)
    with pytest.raises(InputError, match="No condition failed"):
        failed_in(tmp_path, [], frozenset())
    run_suite(teacher, perturb=lambda frame, rng: frame[:, ::-1], episodes=10, cases=0, out=tmp_path)
    with pytest.raises(InputError, match="your own function"):
        failed_in(tmp_path, [], frozenset())


def test_the_shipped_student_plays_through_a_turned_shaking_tinted_camera():
    policy, trouble = attnpolicy.load("pong-robust"), compose(make("rotation"), make("shake"), make("tint"))
    with open_worlds(policy.spec.env.changed(max_steps=400), 1) as worlds:
        *_, [last] = rollout(policy, worlds, [Game(0, trouble)])
    assert last.score >= 0  # random play has about -8 by then
