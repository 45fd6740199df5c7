"""A job's process, from outside and from inside.

It is a fresh interpreter and never a fork, so it inherits no gRPC or CUDA state, and no module of an earlier job.
Its input is an `Order` and a job, on a line each. It ends when that pipe closes, and so never outlives its parent.
"""

import _thread
import os
import pkgutil
import shutil
import signal
import subprocess
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock, Thread
from typing import IO, Any

from attnpolicy.errors import AttnPolicyError, InputError

from .code import Code
from .job import Job, Message, News

POLL = 0.1  # seconds
GRACE = 5  # seconds for a stopped job to close its environments
IN_JOB = "ATTNPOLICY_IN_JOB"

_gpu_users: Counter[str] = Counter()
_gpu_lock = Lock()


class Order(Message):
    release: str
    kind: str  # the job's class, as module:name
    code: Code
    path: tuple[str, ...]  # the command's `sys.path`, for a job on the same machine


@contextmanager
def _quietest_gpu(count: int) -> Iterator[dict[str, str]]:
    """Yield the variable that shows a job one of this machine's `count` GPUs. With none, it changes nothing."""
    if not count:
        yield {}
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    with _gpu_lock:
        gpu = min(visible.split(",")[:count] if visible else map(str, range(count)), key=_gpu_users.__getitem__)
        _gpu_users[gpu] += 1
    try:
        yield {"CUDA_VISIBLE_DEVICES": gpu}
    finally:
        with _gpu_lock:
            _gpu_users[gpu] -= 1


def supervise(lines: bytes, gpus: int, put: Callable[[bytes], None], wanted: Callable[[], bool]) -> None:
    """Run a job for as long as it is `wanted`, and `put` each line of its news. The last says how it ended."""
    put(News.BEGUN.value)
    # One thread: jobs share the cores, and the rounding of a sum depends on how many threads work it out.
    variables = {"OMP_NUM_THREADS": "1"} | dict(os.environ) | {IN_JOB: "1"}
    with (
        TemporaryDirectory(prefix="attnpolicy-job-", ignore_cleanup_errors=True) as scratch,
        _quietest_gpu(gpus) as gpu,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=variables | gpu,
            start_new_session=True,  # Ctrl-C is for the command, which then stops its jobs
        ) as process,
    ):
        assert process.stdout is not None
        ending, listening = None, True
        feeder = Thread(target=_feed, args=(process, lines, lambda: listening and wanted()), daemon=True)
        feeder.start()
        try:
            for line in process.stdout:
                if not line.endswith(b"\n"):
                    break  # it died in the middle of a message
                if not line.startswith(News.MESSAGE):
                    ending = line + process.stdout.read()
                    break
                put(line)
        finally:
            listening = False
            feeder.join()
    put(ending or News.LOST + f"its process ended with status {process.returncode}".encode())


def _feed(process: subprocess.Popen[bytes], lines: bytes, wanted: Callable[[], bool]) -> None:
    assert process.stdin is not None
    with suppress(OSError), process.stdin:
        process.stdin.write(lines)
        process.stdin.flush()
        while process.poll() is None and wanted():
            time.sleep(POLL)
    try:
        process.wait(GRACE)
    except subprocess.TimeoutExpired:
        process.kill()


def _end_with(pipe: int) -> None:
    os.read(pipe, 1)
    _thread.interrupt_main()
    time.sleep(GRACE)
    os._exit(1)


def _do(orders: IO[bytes], news: IO[bytes], scratch: Path) -> None:
    def send(message: Message) -> None:
        news.write(News.MESSAGE + message.model_dump_json().encode() + b"\n")
        news.flush()

    first, second = orders.readline(), orders.readline()
    Thread(target=_end_with, args=(orders.fileno(),), daemon=True).start()
    order = Order.model_validate_json(first)
    if order.release != (release := version("attnpolicy")):
        raise InputError(f"It has attnpolicy {release}, and the command has {order.release}. Install the same one.")
    sys.path[:] = order.path or sys.path
    order.code.load(scratch / "code")
    kind: Any = pkgutil.resolve_name(order.kind)
    job: Job = kind.model_validate_json(second)
    (scratch / "work").mkdir()
    job.work(scratch / "work", send)


def _main(scratch: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background command ignores it, and so would this
    # The pipes are set aside, so that what the user's code prints or reads cannot mix with them.
    with os.fdopen(os.dup(0), "rb") as orders, os.fdopen(os.dup(1), "wb") as news:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        try:
            _do(orders, news, scratch)
            ending, text = News.DONE, ""
        except AttnPolicyError as error:
            ending, text = News.REFUSED if isinstance(error, InputError) else News.FAILED, str(error)
        except (Exception, SystemExit):
            ending, text = News.FAILED, traceback.format_exc()
        finally:
            shutil.rmtree(scratch, ignore_errors=True)  # the parent may have been killed
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        news.write(ending + text.strip().encode(errors="backslashreplace") + b"\n")


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, BrokenPipeError):
        _main(Path(sys.argv[1]))
