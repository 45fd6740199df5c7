import json
import re
import signal
import sys
import time

import cv2
import numpy as np
import pytest
from PIL import Image
from robustness_toys import status_of
from toys import CUE_SPEC, Recorder, serving, write_cue_policy

from attnpolicy import PolicySpec
from attnpolicy.spec import EnvSpec

ENV = ("--env", "toys:Cue-v0")


def test_help_lists_every_command(cli):
    output = cli("--help")
    assert all(f" {name} " in output for name in ("demo", "inspect", "play", "test", "train", "export", "serve"))
    assert cli("--version").startswith("attnpolicy 0.")


def test_inspect_shows_the_spec_as_text(cli, tmp_path):
    spec = CUE_SPEC.changed(actions=("[bold]a", "\x1b[2Jb", "c"))
    path = write_cue_policy(tmp_path / "cue.onnx", spec)
    assert r"0 [bold]a, 1 \x1b[2Jb, 2 c" in cli("inspect", path)
    assert PolicySpec.from_json(cli("inspect", path, "--json"), "") == spec


@pytest.mark.parametrize(("name", "codec"), [("a.webm", b"V_VP8"), ("a.MP4", b"vp09"), ("a.gif", b"GIF89a")])
def test_play_scores_and_saves_a_video_that_browsers_show(cli, cue_file, tmp_path, name, codec):
    video = tmp_path / "vidéo 图" / name
    output = cli("play", cue_file, *ENV, "--episodes", 3, "--video", video)
    assert "Mean score +10.00 over 3 episodes" in output and "OpenCV" not in output
    assert codec in video.read_bytes() and list(video.parent.iterdir()) == [video]
    if name.endswith("gif"):
        with Image.open(video) as image:
            count, first = image.n_frames, np.array(image.convert("RGB"))
    else:
        frames = iter(cv2.VideoCapture(str(video)).read, None)
        first = next(frames)[1][..., ::-1]
        count = 1 + next(number for number, (more, _) in enumerate(frames) if not more)
    assert count == 11
    assert (first[..., 2].astype(int) - first[..., 0]).max() > 80  # the map's glow, on a grey picture


def test_a_served_policy_is_tested_like_a_file(cli, tmp_path):
    with serving({"cue": Recorder()}) as address:
        output = cli("test", f"grpc://{address}/cue", *ENV, "--suite", "paper", "--out", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [c["name"] for c in report["conditions"]] == ["clean", "easy", "moderate", "difficult"]
    assert all(c["returns"] == [10] * 25 and c["interval"] == pytest.approx([1, 1]) for c in report["conditions"])
    assert "100% to 100%" in output and output.endswith(f"Report: {tmp_path / 'report.html'}\n")


def test_failure_and_doubt_have_their_own_exit_statuses(cli, tmp_path):
    # In grey this square is brighter than the blue ground, but by HSV value it is darker, so a tint hides it.
    spec = CUE_SPEC.changed(env=EnvSpec(id="toys:Cue-v0", options={"colour": [60, 60, 60]}))
    path = write_cue_policy(tmp_path / "faint.onnx", spec)
    assert "Verdict: fail" in cli("test", path, *ENV, "--out", tmp_path, status=1)
    assert "One episode gives no interval" in cli("test", path, *ENV, "--out", tmp_path, "--episodes", 1, status=3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["play", "pnog"], "Did you mean 'pong'"),
        (["play", "pong", "--video", "a.avi"], ".webm, .mp4 or .gif"),
        (["play", "pong", "--env", "ALE/Freeway-v5"], "has only NOOP, UP, DOWN"),
        (["play", "pong", "--sticky-actions", "2"], "less than 1"),
        (["test", "pong", "--out", "conftest.py"], "conftest.py is a file"),
        (["test", "pong", "--perturb", "fog,snow"], "with +"),
        (["play", "conftest.py"], "conftest.py:act"),
        (["serve", "toys:act"], "A function cannot be served"),
        (["sweep", "fic-racing", "--env", "Mine-v0", "--dry-run"], "write MODULE:Mine-v0"),
        (["inspect", "127.0.0.1:5"], "write grpc://127.0.0.1:5"),
        (["serve", "pong", "--token-file", "absent"], "Cannot use absent: No such file"),
        (["export", ".", "-o", "a.onnx"], "holds no run"),
        (["train", "quik", "--env", "ALE/Pong-v5", "--out", "nowhere"], "Did you mean 'quick'"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(cli, arguments, message):
    last = cli(*arguments, status=2).splitlines()[-1]
    assert last.startswith("Error: ") and message in last


def test_an_environments_own_error_is_not_taken_for_a_failed_test(cue_file, tmp_path, capsys):
    assert status_of("test", cue_file, "--transfer", "prize=high", "--episodes", 2, "--out", tmp_path) == 2
    assert "toys.py" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_keeps_the_finished_episodes_and_the_same_command_goes_on(start, cli, cue_file, tmp_path):
    command = ("test", cue_file, *ENV, "--episodes", 150, "--out", tmp_path / "out")
    journal = tmp_path / "out" / "unfinished.jsonl"
    with start(*command) as process:
        while process.poll() is None and not (journal.exists() and journal.stat().st_size):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert "Finished episodes are kept" in process.communicate()[0] and process.returncode == 130
    assert re.search(r"Resuming: [1-9]\d* of 750 episodes", cli(*command)) and not journal.exists()
