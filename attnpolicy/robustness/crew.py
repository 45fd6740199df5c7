"""A test's games, shared among workers."""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from attnpolicy.errors import InputError
from attnpolicy.jobs.code import Code
from attnpolicy.jobs.job import Errand, Files, Job, Message, Send, write_files
from attnpolicy.jobs.pool import Pool
from attnpolicy.local import LocalPolicy
from attnpolicy.model import OnnxModel
from attnpolicy.policy import Policy
from attnpolicy.sessions import CUDA
from attnpolicy.sources import open_policy
from attnpolicy.spec import EnvSpec
from attnpolicy.terminal import GamesBar

from .behaviour import is_function
from .journal import Journal, Outcome
from .own import Function, modules_behind, require_importable
from .perturbations import Perturbation
from .perturbations.catalogue import PerturbationSpec
from .playing import Fixture, Round, play
from .suite_files import PATH_OPTIONS
from .suites import Condition

SHARE = 512  # games in a job, at most, so that a worker that joins a long test late finds some left
MAX_FILE_BYTES = 2**26  # of a perturbation's pictures, which every job takes with it
NEWS_SECONDS = 0.5


class Player(Message):
    """How a worker gets the policy: from a file's contents, or by the name of a server or a function."""

    name: str
    version: str
    data: bytes | None = None
    device: str = "cpu"
    env_id: str | None = None
    module: str | None = None  # a function's

    @classmethod
    def of(cls, policy: Policy, name: str | None, env_id: str | None) -> Self:
        """`name` is what the policy was opened by, unless the caller opened it."""
        if type(policy) is LocalPolicy and isinstance(model := policy.model, OnnxModel):
            device = "cuda" if model.provider == CUDA else "cpu"
            return cls(name=policy.name, version=policy.version, data=model.data, device=device)
        if name is None:
            raise InputError(
                f"Workers cannot be given this {type(policy).__name__}. Pass the policy's name in its place: "
                "a file, grpc://HOST:PORT/MODEL or module:function."
            )
        if not is_function(policy):
            return cls(name=name, version=policy.version, env_id=env_id)
        place, _, function = name.rpartition(":")
        module = Path(place).stem if place.endswith(".py") else place
        return cls(name=f"{module}:{function}", version=policy.version, env_id=env_id, module=module)

    def open(self) -> Policy:
        if self.data is not None:
            return LocalPolicy(self.name, OnnxModel(Path(self.name), device=self.device, data=self.data))
        policy = open_policy(self.name, self.env_id)
        if policy.version != self.version:
            policy.close()
            raise InputError(
                f"{self.name} has version {policy.version}, and this test began with {self.version}. Run it again, "
                "at an address that names the same server on every machine."
            )
        return policy


def code_behind(player: Player, env: EnvSpec, conditions: Sequence[Condition], imported: Iterable[str]) -> Code:
    modules = [*sorted(imported), *filter(None, [player.module]), *modules_behind(None, env.id)]
    for condition in conditions:
        require_importable(condition.perturbation)
        modules += modules_behind(condition.perturbation, None)
    return Code.of(modules)


class Played(Message):
    steps: int
    ended: list[tuple[Fixture, Outcome]]


class Share(Job):
    """Some of a round's games."""

    player: Player
    env: EnvSpec
    change: dict[str, JsonValue]
    perturbations: dict[str, tuple[PerturbationSpec, tuple[Function, ...]]]
    files: dict[str, Files]  # what stands for each path that a perturbation names
    fixtures: list[Fixture]
    worlds: int

    def work(self, scratch: Path, send: Send) -> None:
        copies = {}
        for number, (path, files) in enumerate(self.files.items()):
            write_files(scratch / str(number), files)
            copies[path] = str(scratch / str(number) / Path(path).name)
        perturbations = {
            key: _moved(spec, copies).build(
                own.build(frozenset([own.reference.partition(":")[0]])) for own in functions
            )
            for key, (spec, functions) in self.perturbations.items()
        }
        games = Round(self.env, self.change, perturbations, self.fixtures, len(self.fixtures))
        unsent, sent_at = 0, time.monotonic()
        with self.player.open() as policy, closing(play(policy, games, self.worlds)) as loop:
            for steps, ended in loop:
                unsent += len(steps)
                if ended or time.monotonic() - sent_at > NEWS_SECONDS:
                    send(Played(steps=unsent, ended=ended))
                    unsent, sent_at = 0, time.monotonic()


def _moved(spec: PerturbationSpec, copies: dict[str, str]) -> PerturbationSpec:
    moved = {key: copies[str(value)] for key, value in spec.options.items() if key in PATH_OPTIONS and value in copies}
    return spec.changed(options=spec.options | moved, parts=tuple(_moved(part, copies) for part in spec.parts))


def _files(perturbations: Iterable[Perturbation]) -> dict[str, Files]:
    layers = (layer for perturbation in perturbations for layer in perturbation.layers())
    found = {}
    for name in {str(value) for layer in layers for key, value in layer.options if key in PATH_OPTIONS}:
        path = Path(name)
        inside = path.iterdir() if path.is_dir() else [path] if path.exists() else path.parent.glob(path.name)
        files = [file for file in inside if file.is_file()]
        if sum(file.stat().st_size for file in files) > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large to send to a cluster. Keep it under {MAX_FILE_BYTES // 2**20} MB.")
        found[name] = {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
    return found


@dataclass
class _Sharing(Errand):
    share: Share
    journal: Journal
    bar: GamesBar

    def job(self) -> Share | None:
        left = [game for game in self.share.fixtures if game.seed not in self.journal.outcomes(game.key)]
        return self.share.model_copy(update={"fixtures": left}) if left else None

    def hear(self, message: bytes) -> None:
        played = Played.model_validate_json(message)
        for fixture, outcome in played.ended:
            self.journal.add(fixture.key, fixture.seed, outcome)
        self.bar.count(played.steps, [outcome.steps for _, outcome in played.ended])


@dataclass(frozen=True)
class Crew:
    pool: Pool
    player: Player
    code: Code

    def play(self, rounds: Sequence[Round], worlds: int, journal: Journal, bar: GamesBar) -> None:
        """Each outcome is in the journal as soon as its game has ended."""
        total = sum(games.size for games in rounds)
        size = min(SHARE, math.ceil(total / self.pool.room().jobs))
        errands = [_Sharing(share, journal, bar) for games in rounds for share in self._deal(games, size, worlds)]
        with closing(self.pool.run(errands, self.code)) as endings:
            for _, error in endings:
                if error:
                    raise error

    def _deal(self, games: Round, size: int, worlds: int) -> list[Share]:
        """Like cards, so that each job has its part of the long games and of the slow perturbations."""
        fixtures, hands = sorted(games.fixtures), math.ceil(games.size / size)
        whole = Share(
            player=self.player,
            env=games.env,
            change=dict(games.change),
            perturbations={key: (each.spec, Function.all_in(each)) for key, each in games.perturbations.items()},
            files={} if self.pool.local else _files(games.perturbations.values()),
            fixtures=[],
            worlds=worlds,
        )
        dealt = (sorted(fixtures[hand::hands], key=lambda game: (game.random, game.seed)) for hand in range(hands))
        return [whole.model_copy(update={"fixtures": own}) for own in dealt]
