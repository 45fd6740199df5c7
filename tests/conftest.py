import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the networks here are tiny
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, and so would its children

from toys import write_cue_policy  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture
def cue_file(tmp_path):
    return write_cue_policy(tmp_path / "cue.onnx")


@pytest.fixture(scope="session")
def start():
    """Start the real command line, in the folder that holds `toys`."""

    def start(*arguments):
        command = [Path(sys.executable).with_name("attnpolicy"), *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
        )

    return start


@pytest.fixture(scope="session")
def cli(start):
    """Run the command line to its end, check its status, and return what it printed."""

    def cli(*arguments, status=0):
        with start(*arguments) as process:
            try:
                output = process.communicate(timeout=300)[0]
            finally:
                process.kill()
        assert process.returncode == status, output
        assert "Traceback" not in output
        return output

    return cli
