"""`--workers`: several server processes on one port. The kernel spreads connections over them.

A worker reads its config from its standard input, and writes a line of JSON when it is ready or has failed. After that,
each line in asks for its metrics. When its input ends, as it does if the parent dies, it drains and exits.
"""

import json
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from threading import Event, Lock

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from attnpolicy.errors import AttnPolicyError, InputError

from .config import Config, port_error
from .refusals import log

EXIT_SECONDS = 3  # beyond the drain, before a worker is killed
RESTART_SECONDS = 1


class _Worker:
    def __init__(self, config: Config) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            encoding="utf-8",
            start_new_session=True,  # Ctrl-C reaches the parent alone
        )
        assert self.process.stdin and self.process.stdout
        self._input, self._output, self._lock = self.process.stdin, self.process.stdout, Lock()
        self.ready = False
        print(config.model_dump_json(), file=self._input, flush=True)

    def wait_until_ready(self) -> None:
        if error := json.loads(self._output.readline() or '"A worker ended before it was ready; see the log."'):
            raise InputError(error)
        self.ready = True

    def metrics(self) -> str:
        with self._lock, suppress(OSError, ValueError):  # it has just ended
            if self.ready:
                print(file=self._input, flush=True)
                return str(json.loads(self._output.readline()))
        return ""

    def stop(self) -> None:
        with suppress(OSError):
            self._input.close()


class Pool:
    """Starts the workers, replaces one that dies, and stops them all."""

    def __init__(self, config: Config) -> None:
        if sys.platform != "linux":
            raise InputError("Only Linux spreads one port over several processes. Run replicas on ports of their own.")
        self._config = config
        self._workers: list[_Worker] = []

    def collect(self) -> Iterator[Metric]:
        """Every worker's metrics, each sample labelled with its worker's number."""
        merged: dict[str, Metric] = {}
        for number, worker in enumerate(self._workers):
            for family in text_string_to_metric_families(worker.metrics()):
                whole = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [s._replace(labels=s.labels | {"worker": str(number)}) for s in family.samples]
        return iter(merged.values())

    def run(self, ready: Callable[[int], None]) -> None:
        with _reserve(self._config) as reserved:
            config, stop = self._config.changed(port=reserved.getsockname()[1]), Event()
            try:
                self._workers = [_Worker(config) for _ in range(config.workers)]
                for worker in self._workers:
                    worker.wait_until_ready()
                for number in (signal.SIGINT, signal.SIGTERM):
                    signal.signal(number, lambda *_: stop.set())
                ready(config.port)
                while not stop.wait(RESTART_SECONDS):
                    self._replace_dead(config)
            finally:
                self._stop(config)

    def _replace_dead(self, config: Config) -> None:
        for at, worker in enumerate(self._workers):
            if (status := worker.process.poll()) is not None:
                log.error("The worker %d ended with status %d. Starting another.", worker.process.pid, status)
                worker.stop()
                self._workers[at] = _Worker(config)
                try:
                    self._workers[at].wait_until_ready()
                except InputError as error:
                    log.error("%s", error)

    def _stop(self, config: Config) -> None:
        for worker in self._workers:
            worker.stop()
        due = time.monotonic() + config.limits.drain_seconds + EXIT_SECONDS
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(0, due - time.monotonic()))
            worker.process.kill()
            worker.process.wait()


def _reserve(config: Config) -> socket.socket:
    """Bind the port while that must be exclusive, and only then let the workers share it."""
    reserved = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    try:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((config.host.strip("[]"), config.port))
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    except OSError:
        reserved.close()
        raise port_error(config.address) from None
    return reserved


def _work() -> None:
    from . import server
    from .metrics import Metrics
    from .security import Guard

    def tell(text: str) -> None:
        print(json.dumps(text), flush=True)

    def report_metrics() -> None:
        with suppress(OSError):
            for _ in commands:
                tell(generate_latest(metrics.registry).decode())

    commands = open(0, "rb", buffering=0, closefd=False)  # noqa: SIM115 (a buffered read would hold a lock at exit)
    config, metrics = Config.model_validate_json(commands.readline()), Metrics()
    config.start_logging()
    try:
        server.run(config, Guard(config.security), metrics, lambda _: tell(""), until=report_metrics)
    except (AttnPolicyError, OSError) as error:
        tell(str(error))


if __name__ == "__main__":
    _work()
