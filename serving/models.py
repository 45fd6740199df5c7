"""The served models, their versions, and reloading one when its file changes."""

import asyncio
import ctypes
import platform
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakValueDictionary

from attnpolicy.agents import find
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.model import Model, OnnxModel
from attnpolicy.turn import PROBED, Answer, Query

from .batching import Batcher
from .metrics import Metrics
from .probing import Prober
from .refusals import Code, Refusal, log

LINGER_SECONDS = 60  # an old version stays this long after its last episode, for clients that resume


class Version:
    """One loaded file. Episodes keep theirs alive."""

    def __init__(self, name: str, model: Model, metrics: Metrics) -> None:
        self.name, self.id, self.spec = name, model.version, model.spec
        self.provider: str = getattr(model, "provider", "")
        self._batcher, self._prober = Batcher(model, metrics.batches.labels(name).observe), Prober(model)

    async def answer(self, queries: Sequence[Query], alone: bool = False) -> list[Answer]:
        try:
            answers = await self._batcher.submit(queries, alone)
            if not (slow := [(at, query) for at, query in enumerate(queries) if query.saliency in PROBED]):
                Prober.last_action = time.monotonic()
            for at, query in slow:
                probes = await self._prober.probe(query, alone)
                answers[at] = answers[at]._replace(saliency=probes.map(str(query.saliency), answers[at].action))
            return answers
        except Exception as error:
            log.error("The model %r failed: %s", self.name, error)
            message = f"The model {self.name!r} failed on this input; see the server's log."
            raise Refusal(Code.INTERNAL, message) from None


class ServedModel:
    """A name, and the versions under it."""

    newest: Version

    def __init__(self, name: str, model: Model, metrics: Metrics) -> None:
        self.name, self._metrics = name, metrics
        self.versions: WeakValueDictionary[str, Version] = WeakValueDictionary()
        self._lingering: dict[Version, float] = {}
        self.seconds = metrics.seconds.labels(name)
        self.fresh, self.late, self.dropped = (metrics.steps.labels(name, o) for o in ("fresh", "late", "dropped"))
        self._adopt(model)

    def _adopt(self, model: Model) -> None:
        self.newest = self.versions.setdefault(model.version, Version(self.name, model, self._metrics))
        self._metrics.models.labels(self.name, self.newest.id, self.newest.provider).set(1)
        log.info("The model %r is version %s, on %s", self.name, self.newest.id, self.newest.provider)

    def swap(self, model: Model) -> None:
        """Make `model` the one that new episodes start on."""
        old = self.newest
        if model.spec.actions != old.spec.actions:
            raise InputError("Its actions differ, and clients would misread them. Serve it under another name.")
        self._metrics.models.remove(self.name, old.id, old.provider)
        self._adopt(model)
        self.linger(old)

    def linger(self, version: Version) -> None:
        if version is not self.newest:
            self._lingering[version] = time.monotonic() + LINGER_SECONDS

    def sweep(self) -> None:
        self._lingering = {version: until for version, until in self._lingering.items() if until > time.monotonic()}

    def find(self, version: str) -> Version:
        found = self.versions.get(version) if version else self.newest
        if found is None:
            raise Refusal(
                Code.FAILED_PRECONDITION,
                f"The model {self.name!r} is now version {self.newest.id}, and this server does not have "
                f"{version[:40]!r}. Start a new episode.",
            )
        return found


class Models(dict[str, ServedModel]):
    def choose(self, name: str) -> ServedModel:
        if not name and len(self) > 1:
            raise InputError(f"This server has several models. Name one of: {', '.join(self)}.")
        if name and name not in self:
            raise Refusal(Code.NOT_FOUND, str(UnknownNameError("model", name[:100], self)))
        return self[name or next(iter(self))]


class Source:
    """A policy file, loaded and then watched."""

    def __init__(self, path: Path, load: Callable[[Path], Model], metrics: Metrics) -> None:
        self._path, self._load, self._reloads = path, load, metrics.reloads
        self._tried = self._seen = self._stamp()
        self.served = ServedModel(path.stem, load(path), metrics)

    def _stamp(self) -> tuple[int, ...]:
        try:
            found = self._path.stat()
        except OSError:
            return ()
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    async def refresh(self) -> None:
        """Load the file if it has changed, and has stayed the same since the last look."""
        before, self._seen = self._seen, self._stamp()
        if self._seen != before or self._seen == self._tried:
            return
        self._tried, name = self._seen, self.served.name
        try:
            self.served.swap(await asyncio.to_thread(self._load, self._path))
        except Exception as error:  # whatever is wrong with the file, the old version goes on
            log.error("The model %r stays at version %s. %s", name, self.served.newest.id, error)
            self._reloads.labels(name, "refused").inc()
        else:
            self._reloads.labels(name, "loaded").inc()
        if platform.libc_ver()[0] == "glibc":  # it would keep what loading used, anew for each thread that loads
            await asyncio.sleep(0)  # for the loop to let go of a model that was refused, or was loaded already
            ctypes.CDLL(None).malloc_trim(0)


def load_sources(names: Sequence[str], threads: int, device: str, metrics: Metrics) -> list[Source]:
    return [Source(find(name), lambda path: OnnxModel(path, threads, device), metrics) for name in names]
