"""Sweeps as users write them: agents by games by seeds, in a TOML file."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from attnpolicy import sweeps
from attnpolicy.envs import describe, open_worlds
from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.robustness.cases import slug
from attnpolicy.robustness.own import import_all, modules_behind, require_imported
from attnpolicy.spec import Stored
from attnpolicy.toml_files import Table, read_table, require_keys, within

from .recipes import ATARI_100K, Plan, assign, assignment, flatten, make_plan

MAX_RUNS = 10_000
MAX_AGENTS = 100
MAX_PER_GPU = 64
ATARI_100K_GAMES = tuple(
    f"ALE/{game}-v5"
    for game in (
        *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout", "ChopperCommand"),
        *("CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero", "Jamesbond", "Kangaroo", "Krull"),
        *("KungFuMaster", "MsPacman", "Pong", "PrivateEye", "Qbert", "RoadRunner", "Seaquest", "UpNDown"),
    )
)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _assignments(value: object) -> object:
    """A table of settings stands for its KEY=VALUE words."""
    try:
        return [assignment(*pair) for pair in flatten(value).items()] if isinstance(value, dict) else _listed(value)
    except (TypeError, RecursionError):
        raise ValueError("a setting is a number, a word, true, false or a list") from None


Words = Annotated[list[str], BeforeValidator(_listed)]
Assignments = Annotated[list[str], BeforeValidator(_assignments)]


class _Variant(Table):
    name: str = Field(min_length=1, max_length=60)
    recipe: str
    set: Assignments = Field(default_factory=list)


class _File(Table, Stored):
    name: str | None = Field(default=None, min_length=1, max_length=200)
    description: str = ""
    recipes: Words = Field(default_factory=list)
    variants: list[dict[str, Any]] = Field(default_factory=list)
    games: Words = Field(default_factory=list)
    seeds: Any = 3
    atari_100k: bool = False
    set: Assignments = Field(default_factory=list)
    runs_per_gpu: int = 1


class Run(NamedTuple):
    agent: str
    game: str
    plan: Plan

    @property
    def folder(self) -> Path:
        """Within the sweep's."""
        return Path("runs", slug(self.agent), slug(self.game), f"seed-{self.plan.seed}")

    def __str__(self) -> str:
        return f"{self.agent} on {self.game}, seed {self.plan.seed}"


class Sweep(NamedTuple):
    name: str
    description: str
    runs: list[Run]  # a seed of everything comes before the next, so that a part of a sweep says the most
    runs_per_gpu: int
    modules: list[str]  # the user's own, which the games need


def require_games(runs: Iterable[Run]) -> None:
    """A misspelt game should not wait for its turn to be noticed. A plain Atari game is known to exist."""
    for env in {run.plan.env.model_dump_json(): run.plan.env for run in runs}.values():
        if env.atari is None or env.options:
            with open_worlds(env, 1):
                pass


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(sweeps.__file__).parent.glob("*.toml"))}


def _find(source: str) -> Path:
    if source in shipped():
        return shipped()[source]
    path = Path(source).expanduser()
    if not (path.suffix or path.is_file()):
        raise UnknownNameError("sweep", source, shipped())
    return path


def _seeds(given: object) -> Sequence[int]:
    if type(given) is int and 1 <= given <= MAX_RUNS:
        return range(given)
    if isinstance(given, list) and given and all(type(seed) is int and 0 <= seed < 2**31 for seed in given):
        return given
    raise InputError(f"seeds is a count from 1 to {MAX_RUNS:,}, or a list such as [0, 1, 2], not {given!r:.50}.")


def _require_distinct(kind: str, names: Iterable[object]) -> None:
    """Each names a folder, on file systems that ignore case too."""
    [(name, count)] = Counter(slug(str(name)).lower() for name in names).most_common(1)
    if count > 1:
        raise InputError(f"Two {kind} would share the folder {name!r}. Make them differ in a letter a-z or a digit.")


def _plan(variant: _Variant, game: str, file: _File, typed: Sequence[str]) -> Plan:
    plan = make_plan(variant.recipe, describe(game))
    if file.atari_100k and plan.env.atari is None:
        raise InputError(f"atari_100k is for Atari games, such as ALE/Pong-v5, and {game} is not one.")
    plan = assign(plan, [*(ATARI_100K if file.atari_100k else ()), *file.set, *variant.set, *typed])
    if not plan.recipe.evaluation_games:
        raise InputError("A sweep scores each run by its last evaluation, so evaluation_games must be 1 or more.")
    return plan


def read_sweep(
    source: str | os.PathLike[str],
    *,
    games: Sequence[str] = (),
    seeds: int | None = None,
    assignments: Sequence[str] = (),
    runs_per_gpu: int | None = None,
    imports: Iterable[str] = (),
) -> Sweep:
    """Read a shipped sweep by name, or a file. The keywords come before what the file says."""
    path, imported = _find(os.fspath(source)), import_all(imports)
    table = read_table(path, "sweep", _File)
    with within(os.fspath(source)):
        if isinstance(table.get("variants"), dict):
            raise InputError("Begin each variant with [[variants]], in double brackets.")
        file = _File.model_validate(table)
        variants = [_Variant(name=recipe, recipe=recipe) for recipe in file.recipes]
        for number, entry in enumerate(file.variants, 1):
            with within(f"variant {number}"):
                if misplaced := sorted(entry.keys() & _File.model_fields.keys() - _Variant.model_fields.keys()):
                    raise InputError(f"{misplaced[0]} is for the whole sweep. Move it above the first [[variants]].")
                require_keys(entry, _Variant.model_fields)
                variants.append(_Variant.model_validate(entry))
        if not games:  # typing an id is consent to import its module, and a file's is not
            games = file.games or (ATARI_100K_GAMES if file.atari_100k else ())
            for game in games:
                if ":" in game:
                    require_imported(game, imported)
        numbers = _seeds(file.seeds if seeds is None else seeds)
        if not (variants and games):
            raise InputError('It needs agents and games, such as recipes = ["quick"] and games = ["ALE/Pong-v5"].')
        if len(variants) > MAX_AGENTS or len(variants) * len(games) * len(numbers) > MAX_RUNS:
            raise InputError(f"A sweep has at most {MAX_AGENTS} agents and {MAX_RUNS:,} runs. Split it up.")
        if not 1 <= (per_gpu := file.runs_per_gpu if runs_per_gpu is None else runs_per_gpu) <= MAX_PER_GPU:
            raise InputError(f"1 to {MAX_PER_GPU} runs can share a GPU, not {per_gpu}.")
        for kind, names in (("agents", [each.name for each in variants]), ("games", games), ("seeds", numbers)):
            _require_distinct(kind, names)
        firsts = []
        for game in games:
            for variant in variants:
                with within(variant.name):
                    firsts.append(Run(variant.name, game, _plan(variant, game, file, assignments)))
    runs = [run._replace(plan=run.plan.changed(seed=seed)) for seed in numbers for run in firsts]
    modules = [*sorted(imported), *(module for run in firsts for module in modules_behind(None, run.plan.env.id))]
    return Sweep(file.name or path.stem, file.description, runs, per_gpu, list(dict.fromkeys(modules)))
