"""Suites as users write them: by name, in a TOML file, or as words on the command line."""

import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import EnvSpec, Stored
from attnpolicy.toml_files import Table, read_table, require_keys, within

from .own import allowed_function, import_all
from .perturbations import CATALOGUE, Perturbation, compose, from_function, make
from .suites import BUILT_IN, MAX_CONDITIONS, MAX_NAME, Condition, Suite, condition, distinct

CUSTOM = "custom"  # the name of conditions that were given one by one
PATH_OPTIONS = ("path",)  # in a file, these are relative to it

Extra = str | Perturbation | Condition | Callable[..., object]


class _Layer(Table):
    """Any other key is one of the perturbation's options."""

    perturbation: str | None = None
    function: str | None = None
    strength: float | None = None
    severity: int | None = None


class _Entry(Table):
    name: str | None = Field(default=None, min_length=1, max_length=MAX_NAME)
    description: str | None = None
    threshold: float | None = None
    env: dict[str, JsonValue] = Field(default_factory=dict)
    compose: list[dict[str, Any]] = Field(default_factory=list)


class _File(Table, Stored):
    name: str | None = Field(default=None, min_length=1, max_length=MAX_NAME)
    threshold: float | None = None
    episodes: int | None = None
    include: list[str] = Field(default_factory=list)
    conditions: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_CONDITIONS)


def _layer(table: Mapping[str, Any], imported: frozenset[str], folder: Path, also: Iterable[str] = ()) -> Perturbation:
    layer = _Layer.model_validate({key: table[key] for key in _Layer.model_fields if key in table})
    if layer.perturbation is None:
        require_keys(table, _Layer.model_fields, also)
    if layer.function is not None and layer.perturbation is None:
        if layer.severity is not None:
            raise InputError(f"A function has no severities. Give {layer.function} a strength.")
        return from_function(allowed_function(layer.function, imported), layer.strength)
    if layer.perturbation is None or layer.function is not None:
        raise InputError("Name either a perturbation or a function.")
    if layer.perturbation not in CATALOGUE:
        raise UnknownNameError("perturbation", layer.perturbation, CATALOGUE)
    known = CATALOGUE[layer.perturbation].defaults
    require_keys(table, _Layer.model_fields, known, also)
    options = {key: table[key] for key in known if key in table}
    options |= {key: str(folder / Path(str(options[key])).expanduser()) for key in PATH_OPTIONS if key in options}
    return make(layer.perturbation, layer.strength, severity=layer.severity, **options)


def _condition(table: Mapping[str, Any], imported: frozenset[str], folder: Path) -> Condition:
    entry = _Entry.model_validate({key: table[key] for key in _Entry.model_fields if key in table})
    layers = [_layer(part, imported, folder) for part in entry.compose]
    if table.keys() - _Entry.model_fields.keys():
        layers.insert(0, _layer(table, imported, folder, also=_Entry.model_fields))
    name = entry.name
    if not name and table.keys() - {"threshold", "description"} == {"perturbation", "severity"}:
        name = f"{table['perturbation']}@{table['severity']}"
    made = condition(compose(*layers) if layers else None, entry.env, name=name, threshold=entry.threshold)
    return replace(made, description=entry.description or made.description)


def _sweep(table: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A list of strengths or severities stands for a condition at each."""
    for key, mark in (("strength", "="), ("severity", "@")):
        if isinstance(values := table.get(key), list) and 0 < len(values) <= MAX_CONDITIONS:
            named = isinstance(table.get("name"), str)
            return [{**table, key: v} | ({"name": f"{table['name']}{mark}{v}"} if named else {}) for v in values]
    return [table]


def _built_in(name: str, env: EnvSpec | None) -> Sequence[Condition]:
    if name not in BUILT_IN:
        raise UnknownNameError("suite", name, BUILT_IN)
    return BUILT_IN[name](env)


def read_suite(path: Path, env: EnvSpec | None = None, imported: frozenset[str] = frozenset()) -> Suite:
    table = read_table(path, "suite", _File)
    with within(str(path)):
        if isinstance(table.get("conditions"), dict):
            raise InputError("Begin each condition with [[conditions]], in double brackets.")
        file = _File.model_validate(table)
        conditions = [each for name in dict.fromkeys(file.include) for each in _built_in(name, env)]
        own: list[Condition] = []
        for number, entry in enumerate(file.conditions, 1):
            with within(f"condition {number}"):
                own += [_condition(each, imported, path.parent) for each in _sweep(entry)]
                if len(own) > MAX_CONDITIONS:
                    raise InputError(f"A suite has at most {MAX_CONDITIONS:,} conditions.")
        if not (conditions or own):
            raise InputError('It has no conditions. Add a [[conditions]] table, or include = ["paper"].')
        names = {each.name for each in own}  # the file's own take the place of included ones of the same name
        kept = distinct(each for each in conditions if each.name not in names)
        return Suite(file.name or path.stem, (*kept, *own), file.threshold, file.episodes)


def _value(text: str) -> Any:
    """A number, a TOML value such as true or [1, 2], or else the text itself."""
    for read in (int, float, lambda text: tomllib.loads(f"value = {text}")["value"]):
        with suppress(ValueError, RecursionError):
            return read(text)
    return text


def _pairs(text: str) -> dict[str, Any]:
    """Read `key=value,key=value`. A value may hold commas, as a list does."""
    pairs = [pair.partition("=") for pair in re.split(r",\s*(?=\w+\s*=)", text) if pair]
    if not all(equals for _, equals, _ in pairs):
        raise InputError("Write settings as KEY=VALUE, parted by commas.")
    return {key.strip(): _value(value.strip()) for key, _, value in pairs}


def parse_perturbation(text: str, imported: frozenset[str] = frozenset()) -> Condition:
    """Read `NAME[=STRENGTH|@SEVERITY][,OPTION=VALUE]`, or several joined by +. NAME may be `module:function`."""
    layers = []
    with within(f"--perturb {text[:100]}"):
        for part in re.split(r"\s*\+\s*(?=[A-Za-z_])", text.strip()):
            head, *rest = re.split(r",\s*(?=[A-Za-z_])", part, maxsplit=1)
            name, *amount = (word.strip() for word in re.split("([=@])", head, maxsplit=1))
            allowed = imported
            if ":" in name:  # typing a function's name is consent to import it
                place, _, function = name.rpartition(":")
                [module] = import_all([place])
                name, allowed = f"{module}:{function}", imported | {module}
            if rest and re.split("[@,]", rest[0])[0] in CATALOGUE:
                raise InputError("Join perturbations with + to apply them together, or repeat --perturb for each.")
            table = {"function" if ":" in name else "perturbation": name} | _pairs("".join(rest))
            if amount:
                table["strength" if amount[0] == "=" else "severity"] = _value(amount[1])
            layers.append(_layer(table, allowed, Path()))
    return condition(compose(*layers), name=text.strip()[:MAX_NAME])


def parse_change(text: str) -> Condition:
    with within(f"--transfer {text[:100]}"):
        return condition(env=_pairs(text))


def assemble(
    suite: Suite | str | os.PathLike[str] | None,
    extras: Sequence[Extra] = (),
    env: EnvSpec | None = None,
    imported: frozenset[str] = frozenset(),
) -> Suite:
    """A suite with some more conditions. With neither, it is `paper`. `env` is None for a recording."""
    if suite is None:
        suite = Suite(CUSTOM, ()) if extras else "paper"
    if isinstance(suite, str) and (suite in BUILT_IN or not (Path(suite).suffix or Path(suite).is_file())):
        suite = Suite(suite, tuple(_built_in(suite, env)))
    elif not isinstance(suite, Suite):
        suite = read_suite(Path(suite).expanduser(), env, imported)
    more = [parse_perturbation(extra, imported) if isinstance(extra, str) else extra for extra in extras]
    added = [extra if isinstance(extra, Condition) else condition(_perturbation(extra)) for extra in more]
    name = f"{suite.name}+{CUSTOM}" if added and suite.conditions else suite.name
    return replace(suite, name=name, conditions=distinct([*suite.conditions, *added]))


def _perturbation(given: Any) -> Perturbation:
    return given if isinstance(given, Perturbation) else from_function(given)
