"""The command that runs the benchmarks, on a folder of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = {
    "plain": "import sys; print('ran with', sys.argv[1:])",
    "broken": "raise SystemExit(3)",
    "peerless": "import no_such_peer.part",
    "plain_peers": "raise SystemExit('a part of another')",
}


@pytest.fixture
def run_all(tmp_path):
    for folder in ("benchmarks", "docs"):
        (tmp_path / folder).mkdir()
    runner = shutil.copy(Path(__file__).parents[1] / "benchmarks" / "all.py", tmp_path / "benchmarks")
    for name, code in SCRIPTS.items():
        (tmp_path / "benchmarks" / f"{name}.py").write_text(f'"""About."""\nif __name__ == "__main__":\n    {code}\n')
    (tmp_path / "docs" / "performance.md").write_text(
        "python benchmarks/plain.py -a 1\n| `python benchmarks/plain.py` |"
    )
    return lambda *words: subprocess.run([sys.executable, runner, *words], capture_output=True, text=True)


def test_each_documented_command_runs_though_another_fails_or_lacks_its_peer(run_all):
    done = run_all()
    assert (done.returncode, done.stderr) == (1, "Failed: broken\n")
    assert "ran with ['-a', '1']" in done.stdout and "ran with []" in done.stdout
    assert "Skipped: no_such_peer not installed" in done.stdout


def test_some_are_chosen_with_their_own_options(run_all):
    assert run_all("plain -b").stdout.count("ran with") == 1 and run_all("--skip", "broken").returncode == 0
    assert "ran with" not in run_all("--list").stdout and "Choose from broken, peerless, plain." in run_all("x").stderr
