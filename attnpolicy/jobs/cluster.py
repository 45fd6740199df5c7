"""Jobs on Dask distributed. A task only attends the job's process, and passes its news on through a queue."""

import math
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import dask.config
from distributed import Client, Future, KilledWorker, Queue, Status, get_client, get_worker

from attnpolicy.errors import InputError, UnavailableError

from .job import News
from .pool import Note, Pool, Room
from .process import POLL, supervise

GPU = "GPU"  # the resource that workers declare
CONNECT_SECONDS = 10
LOOK_SECONDS = 2  # between looks at whether there are any workers


def gpu_share(per_gpu: int) -> float:
    """Just under 1 / per_gpu, in a form that Dask adds and subtracts without rounding."""
    return math.floor(2**30 / per_gpu) / 2**30


def attend(queue_name: str, ticket: str, lines: bytes, needs_gpu: bool) -> None:
    """The task. Dask cannot interrupt one, so this looks for itself whether it is still wanted."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    gpus = math.ceil(worker.state.total_resources[GPU]) if needs_gpu else 0
    with closing(Queue(queue_name, get_client())) as queue:
        supervise(
            lines,
            gpus,
            lambda line: queue.put([ticket, line]),
            lambda: task.state != "cancelled" and worker.status not in (Status.closing, Status.closed),
        )


class Cluster(Pool):
    local = False

    def __init__(self, address: str, note: Note, patience: float) -> None:
        super().__init__(note)
        self._address, self._patience = address, patience
        self._futures: dict[str, Future[None]] = {}
        self._looked = 0.0
        in_file = address.endswith(".json")
        if in_file and not Path(address).is_file():
            raise InputError(f"There is no scheduler file {address}. Check the path, and that the scheduler is up.")
        if not address.strip():
            raise InputError("--cluster takes a Dask scheduler's address, such as tcp://10.0.0.1:8786.")
        place = {"scheduler_file" if in_file else "address": address}
        try:
            self._client = Client(**place, timeout=CONNECT_SECONDS, set_as_default=False, direct_to_workers=False)
        except (OSError, ValueError, TypeError, RuntimeError, LookupError) as error:
            raise UnavailableError(
                "UNAVAILABLE", f"No Dask scheduler answers at {address}. Is `dask scheduler` running there? ({error})"
            ) from None
        with self._connected():
            self._queue = Queue(client=self._client)

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
            if self._client.status != "running":
                raise OSError("the connection closed")
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise UnavailableError(
                "UNAVAILABLE", f"The scheduler at {self._address} is gone. Finished work is kept: run this again."
            ) from error

    def room(self) -> Room:
        began, said = time.monotonic(), False
        while not (workers := self._workers()):
            if time.monotonic() - began > self._patience:
                message = f"The cluster at {self._address} has had no workers for {self._patience:g} s. Start some."
                raise UnavailableError("UNAVAILABLE", message)
            if not said and time.monotonic() - began > LOOK_SECONDS:
                said = True
                self._note(f"Waiting for a worker to join {self._address}")
            time.sleep(POLL)
        self._looked = time.monotonic()
        return Room(sum(room.jobs for room in workers), sum(room.gpus for room in workers))

    def _workers(self) -> list[Room]:
        with self._connected():
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        return [Room(worker["nthreads"], math.ceil(worker["resources"].get(GPU, 0))) for worker in workers]

    def _start(self, ticket: str, lines: bytes, per_gpu: int) -> None:
        resources = {GPU: gpu_share(per_gpu)} if per_gpu else None
        with self._connected(), dask.config.set({"distributed.admin.large-graph-warning-threshold": "2GB"}):
            self._futures[ticket] = self._client.submit(
                attend, self._queue.name, ticket, lines, bool(per_gpu), key=f"attnpolicy-{ticket}", resources=resources
            )

    def _stop(self, ticket: str) -> None:
        if future := self._futures.pop(ticket, None):
            future.release()

    def _news(self) -> Iterable[tuple[str, bytes]]:
        # Looked at first: what a task sent is in the queue by the time that it has ended.
        broken = {ticket: future for ticket, future in self._futures.items() if future.status in ("error", "cancelled")}
        with self._connected():
            news = [(ticket, bytes(line)) for ticket, line in self._queue.get(batch=True)]
            news += [(ticket, _last_line(future)) for ticket, future in broken.items()]
        if not news:
            time.sleep(POLL)
            if time.monotonic() - self._looked > LOOK_SECONDS:
                self.room()
        return news

    def close(self) -> None:
        with suppress(OSError, RuntimeError):
            self._queue.close()
            self._client.close(timeout=CONNECT_SECONDS)


def _last_line(future: "Future[None]") -> bytes:
    error = None if future.cancelled() else future.exception()
    if error is None or isinstance(error, KilledWorker | OSError):
        return News.LOST + b"its worker died"
    advice = "The scheduler and every worker need this release of attnpolicy, and the same Python."
    return News.FAILED + f"{type(error).__name__}: {error} {advice}".encode()
