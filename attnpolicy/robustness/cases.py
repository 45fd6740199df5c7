"""A failure as a small file: all that is needed to make it happen again."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import Field, JsonValue, model_validator

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels
from attnpolicy.rollout import MAX_SEED
from attnpolicy.spec import EnvSpec, Settings, Stored

from .own import Function
from .perturbations import PerturbationSpec

MAX_BYTES = 2**20
MAX_LEAD_IN = 128


class Trace(Settings):
    """What happened: two games' returns, or two actions at one frame of a recording."""

    clean: float
    perturbed: float
    digest: str  # of everything that the network was given, and every action


def digest_of(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


class InGame(Settings):
    """The perturbed game fails by scoring under `floor`."""

    env: EnvSpec
    change: dict[str, JsonValue] = Field(default_factory=dict)
    floor: float


class OnRecording(Settings):
    """The perturbed recording fails by changing the action at `frame`."""

    path: str
    every: int = Field(default=1, ge=1)
    frame: int = Field(ge=0)
    lead_in: int = Field(ge=1, le=MAX_LEAD_IN)  # frames, up to and with that one, that may be perturbed


class Case(Stored):
    condition: str
    summary: str = ""
    policy: str  # as the user named it
    policy_version: str
    seed: int = Field(ge=0, le=MAX_SEED)
    perturbation: PerturbationSpec | None
    functions: tuple[Function, ...] = ()
    imports: tuple[str, ...] = ()  # for the replay command to name: reading a case imports nothing
    game: InGame | None = None
    recording: OnRecording | None = None
    trace: Trace

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if (self.game is None) == (self.recording is None):
            raise ValueError("a case has either a game or a recording")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file() or path.stem == "report":
            raise InputError(f"There is no case in {path}. A test writes cases to the folder cases, beside its report.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a case can be, which is {MAX_BYTES:,} bytes.")
        return cls.from_json(path.read_bytes(), str(path))

    @property
    def file(self) -> str:
        """Its place in a report's folder. The name follows the contents, so no later test overwrites another case."""
        return f"cases/{slug(self.condition)}-{digest_of([as_json(self).encode()])[:8]}.json"

    def command(self, folder: Path) -> str:
        imports = [word for module in self.imports for word in ("--import", module)]
        return shlex.join(["attnpolicy", "replay", str(folder / self.file), "--policy", self.policy, *imports])


def as_json(value: Settings) -> str:
    """Unlike pydantic's own, this can hold a file name that is not UTF-8."""
    return json.dumps(value.model_dump(), indent=2) + "\n"


def slug(text: str) -> str:
    """Text as part of a file's name, on any system."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-.")[:60] or "case"


class Showing(NamedTuple):
    """One playing of a case."""

    trace: Trace
    fails: bool
    summary: str
    clip: list[Pixels]  # clean and perturbed, side by side
    rate: float


class NoCaseError(Exception):
    """A failure could not be pinned down. The message says why."""
