import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from robustness_toys import cue_frames

TESTS = """
import sys


def test_unrelated():
    assert [name for name in sys.modules if name.startswith("attnpolicy")] == [
        "attnpolicy.errors", "attnpolicy.lazy", "attnpolicy", "attnpolicy.pytest_plugin"
    ]


def test_holds(robustness):
    import toys
    assert robustness("cue.onnx", "paper", episodes=5).verdict == "pass"


def blackout(frame, rng):
    return frame * 0


def test_breaks(robustness):
    robustness("cue.onnx", perturb=blackout, episodes=5)


def test_recorded(robustness):
    robustness("cue.onnx", perturb="delayed_frames=1", frames="frames.npz")


def test_unsettled(robustness):
    robustness("cue.onnx", perturb="dropped_frames=0.1", episodes=5)


def test_no_better_than_random(robustness):
    from attnpolicy.functions import FunctionPolicy
    robustness(FunctionPolicy(lambda frame: 0, "Cue-v0"), episodes=5)


def test_typo(robustness):
    robustness("cue.onnx", "papr")
"""


def test_the_plugin_passes_fails_and_skips_and_its_replay_command_works(cue_file, tmp_path):
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "test_robot.py").write_text(TESTS)
    np.savez(tmp_path / "frames.npz", frames=cue_frames(60))

    def run(program, *arguments):
        command = [Path(sys.executable).with_name(program), *arguments]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_ADDOPTS": ""}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout

    output = run("pytest", "-v", "checks")
    assert dict(re.findall(r"::test_(\w+) ([A-Z]+)", output)) == {
        "unrelated": "PASSED",
        "holds": "PASSED",
        "breaks": "FAILED",
        "recorded": "FAILED",
        "unsettled": "SKIPPED",
        "no_better_than_random": "FAILED",
        "typo": "FAILED",
    }, output
    assert re.search(r"blackout=1 .*: fail\n  It keeps -?\d+% \(-?\d+% to \d+%\), which is below 90%", output)
    assert "Agreement is not a score" in output and "Did you mean 'paper'" in output
    assert len(list(tmp_path.glob("attnpolicy-report/*/report.html"))) == 5
    commands = re.findall(r"^  Replay: (.*)", output, re.M)
    assert "--import checks/test_robot.py" in commands[0]
    assert all("reproduced exactly" in run(*shlex.split(command)) for command in commands[:2])
    assert "1 failed, 1 passed" in run("pytest", "checks", "--attnpolicy-strict", "-k", "unsettled or holds")
