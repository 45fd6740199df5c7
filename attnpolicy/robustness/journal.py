"""Finished episodes, kept on disk as they end, so that an interrupted test can go on."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from attnpolicy.errors import InputError
from attnpolicy.files import write_text
from attnpolicy.spec import Stored

from .behaviour import Tally

NAME = "unfinished.jsonl"


class Outcome(NamedTuple):
    """One finished episode."""

    score: float
    truncated: bool
    steps: int
    tally: Tally
    picture: str = ""


class _Line(Stored):
    key: str
    seed: int
    outcome: Outcome


def key_of(*facts: object) -> str:
    """Episodes are shared only under one key, so `facts` must hold everything that they depend on."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]


def _lines(path: Path) -> Iterator[_Line]:
    with path.open("rb") as file:
        for text in file:
            with suppress(InputError):  # a line that was cut short is played again
                yield _Line.from_json(text, str(path))


def _text(line: _Line) -> str:
    return "\n" + line.model_dump_json()  # the newline comes first, to end a line that was cut short


class Journal:
    """Outcomes by key and seed. Without a path they are only remembered."""

    def __init__(self, path: Path | None = None, resume: bool = True) -> None:
        self._path = path
        self._outcomes: dict[str, dict[int, Outcome]] = {}
        self._unclaimed: defaultdict[str, dict[int, Outcome]] = defaultdict(dict)
        if path and not resume:
            path.unlink(missing_ok=True)
        for line in _lines(path) if path and path.is_file() else ():
            self._unclaimed[line.key][line.seed] = line.outcome

    def outcomes(self, key: str) -> dict[int, Outcome]:
        if key not in self._outcomes:
            self._outcomes[key] = self._unclaimed.pop(key, {})
        return self._outcomes[key]

    def add(self, key: str, seed: int, outcome: Outcome) -> None:
        self.outcomes(key)[seed] = outcome
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(_text(_Line(key=key, seed=seed, outcome=outcome)))

    def finish(self) -> None:
        """Drop this test's episodes, now that it has a report. Those of another interrupted test stay."""
        if self._path and self._path.is_file():
            if others := "".join(_text(line) for line in _lines(self._path) if line.key not in self._outcomes):
                write_text(self._path, others)
            else:
                self._path.unlink()
