"""Finished episodes, kept on disk as they end, so that an interrupted test can go on."""

import hashlib
import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from attnpolicy.errors import InputError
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


class Journal:
    """Outcomes by key and seed. Without a path they are only remembered."""

    def __init__(self, path: Path | None = None, resume: bool = True) -> None:
        self.outcomes: defaultdict[str, dict[int, Outcome]] = defaultdict(dict)
        self._path = path
        if path and resume and path.is_file():
            with path.open("rb") as lines:
                for text in lines:
                    with suppress(InputError):  # a line that was cut short is played again
                        line = _Line.from_json(text, str(path))
                        self.outcomes[line.key][line.seed] = line.outcome

    def add(self, key: str, seed: int, outcome: Outcome) -> None:
        self.outcomes[key][seed] = outcome
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:  # the newline comes first, to end a cut line
                file.write("\n" + _Line(key=key, seed=seed, outcome=outcome).model_dump_json())
