"""The one interface for running jobs, and its local form."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar
from uuid import uuid4

from attnpolicy.errors import AttnPolicyError, InputError

from .code import Code
from .job import Errand, News
from .process import IN_JOB, POLL, Order, supervise

ATTEMPTS = 5
MAX_WORKERS = 1024

Note = Callable[[str], None]
Sent = TypeVar("Sent", bound=Errand)


class Room(NamedTuple):
    jobs: int  # that can run at once
    gpus: int


class Pool(ABC):
    """Somewhere to run jobs. A ticket names one attempt at one."""

    local: bool  # whether its jobs see this machine's files

    def __init__(self, note: Note) -> None:
        self._note = note

    @abstractmethod
    def room(self) -> Room:
        """What the pool has now, once it has any worker."""

    @abstractmethod
    def _start(self, ticket: str, lines: bytes, per_gpu: int) -> None: ...

    @abstractmethod
    def _stop(self, ticket: str) -> None:
        """Forget an attempt, and end it if it still runs."""

    @abstractmethod
    def _news(self) -> Iterable[tuple[str, bytes]]:
        """Wait a moment for lines from jobs, and return them with their tickets."""

    @abstractmethod
    def close(self) -> None: ...

    def run(
        self, errands: Iterable[Sent], code: Code, per_gpu: int = 0
    ) -> Generator[tuple[Sent, AttnPolicyError | None]]:
        """Yield each errand as it ends, with its error if it failed. Closing the generator stops the rest.

        A job whose process or worker dies is started again. With `per_gpu`, each job gets a GPU that so many share.
        """
        attempts: dict[str, tuple[Sent, int]] = {}
        begun: set[str] = set()
        release, path = version("attnpolicy"), tuple(map(str, sys.path)) if self.local else ()

        def start(errand: Sent, number: int) -> Iterator[tuple[Sent, AttnPolicyError | None]]:
            job, ticket = errand.job(), uuid4().hex
            if job is None:
                yield errand, None
                return
            order = Order(release=release, kind=f"{job.__module__}:{type(job).__name__}", code=code, path=path)
            attempts[ticket] = errand, number
            self._start(ticket, f"{order.model_dump_json()}\n{job.model_dump_json()}\n".encode(), per_gpu)

        try:
            for errand in errands:
                yield from start(errand, 1)
            while attempts:
                for ticket, line in self._news():
                    if ticket not in attempts:
                        continue  # from a worker that was given up on
                    (errand, number), news, text = attempts[ticket], News(line[:1]), line[1:].rstrip()
                    if news is News.MESSAGE:
                        errand.hear(text)
                        continue
                    if news is News.BEGUN:
                        if ticket not in begun:
                            begun.add(ticket)
                            continue
                        # Dask has moved it from a dead worker, as it was first sent. Less may be left to do by now.
                        news, text = News.LOST, b"its worker died"
                    del attempts[ticket]
                    self._stop(ticket)
                    if news is News.LOST and number < ATTEMPTS:
                        self._note(f"A job starts again, because {text.decode()}.")
                        yield from start(errand, number + 1)
                    else:
                        yield errand, _error(news, text.decode())
        finally:
            for ticket in attempts:
                self._stop(ticket)


def _error(news: News, text: str) -> AttnPolicyError | None:
    if news is News.LOST:
        return AttnPolicyError(f"A job was lost {ATTEMPTS} times, last because {text}. Has it enough memory and time?")
    kind = InputError if news is News.REFUSED else AttnPolicyError
    return None if news is News.DONE else kind(f"On a worker: {text}")


class Processes(Pool):
    """Jobs on this machine."""

    local = True

    def __init__(self, room: Room, note: Note) -> None:
        super().__init__(note)
        self._room, self._threads = room, ThreadPoolExecutor(room.jobs, "attnpolicy-job")
        self._lines: SimpleQueue[tuple[str, bytes]] = SimpleQueue()
        self._wanted: set[str] = set()

    def room(self) -> Room:
        return self._room

    def _start(self, ticket: str, lines: bytes, per_gpu: int) -> None:
        self._wanted.add(ticket)
        self._threads.submit(self._attend, ticket, lines, self._room.gpus if per_gpu else 0)

    def _attend(self, ticket: str, lines: bytes, gpus: int) -> None:
        try:
            if ticket in self._wanted:
                supervise(lines, gpus, lambda line: self._lines.put((ticket, line)), lambda: ticket in self._wanted)
        except Exception as error:  # such as no memory for another process
            self._lines.put((ticket, News.FAILED + f"The job could not be run: {error}".encode()))

    def _stop(self, ticket: str) -> None:
        self._wanted.discard(ticket)

    def _news(self) -> Iterable[tuple[str, bytes]]:
        with suppress(Empty):
            return [self._lines.get(timeout=POLL)]
        return []

    def close(self) -> None:
        self._wanted.clear()
        self._threads.shutdown()


def check_pool(workers: int | None, cluster: str | None) -> None:
    if workers is not None and cluster is not None:
        raise InputError("Pass --workers for processes on this machine, or --cluster, but not both.")
    if workers is not None and not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers is 1 to {MAX_WORKERS:,}, not {workers}.")
    if cluster is not None and find_spec("distributed") is None:
        raise InputError("--cluster needs Dask. Install the `cluster` extra: in a checkout, pip install '.[cluster]'")


@contextmanager
def open_pool(
    workers: int | None, cluster: str | None, note: Note, *, gpus: int = 0, patience: float = float("inf")
) -> Iterator[Pool]:
    """The Dask scheduler at `cluster`, or else `workers` processes that share this machine's `gpus`.

    `patience` is how many seconds a cluster may be without workers.
    """
    check_pool(workers, cluster)
    if os.environ.get(IN_JOB):
        raise InputError("A job cannot start workers. In a script, put the call under `if __name__ == '__main__':`.")
    pool: Pool
    if cluster is None:
        pool = Processes(Room(workers or 1, gpus), note)
    else:
        from .cluster import Cluster

        pool = Cluster(cluster, note, patience)
    with closing(pool):
        yield pool
