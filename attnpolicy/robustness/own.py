"""The user's own code. A suite or case may name it, but only the user can have it imported."""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import gymnasium

from attnpolicy.errors import InputError
from attnpolicy.jobs.code import importable_name
from attnpolicy.modules import find_function, find_module
from attnpolicy.spec import Settings

from .perturbations import Perturbation, from_function

REFERENCE = re.compile(r"[\w.-]+:\w+")


def import_all(names: Iterable[str]) -> frozenset[str]:
    """Import modules that the user named, each as `package.module` or `folder/module.py`, and return their names."""
    return frozenset(find_module(os.fspath(name)).__name__ for name in names)


def require_imported(reference: str, imported: frozenset[str]) -> None:
    """`reference` is `module:name`, from a file."""
    if (module := reference.partition(":")[0]) not in imported:
        raise InputError(f"{reference} would import a Python module. To allow it, pass --import {module}")


def allowed_function(reference: str, imported: frozenset[str]) -> Any:
    if not REFERENCE.fullmatch(reference := reference.replace(".py:", ":")):
        raise InputError(f"A function is named as module:function, not {reference[:100]!r}.")
    require_imported(reference, imported)
    return find_function(reference)


def _functions(perturbation: Perturbation | None) -> Iterator[tuple[Perturbation, Any]]:
    for layer in perturbation.layers() if perturbation else ():
        if layer.kind.family == "own":
            yield layer, vars(layer.kind.apply)["function"]


def _module(function: object) -> str:
    return str(getattr(function, "__module__", ""))


def _file(module: str) -> Path | None:
    path = getattr(sys.modules.get(module), "__file__", None)
    return Path(path) if path else None


class Function(Settings):
    """Where a case's own perturbation came from."""

    name: str
    reference: str  # module:function
    neutral: float
    limit: float

    @classmethod
    def all_in(cls, perturbation: Perturbation | None) -> tuple[Self, ...]:
        found = []
        for layer, function in _functions(perturbation):
            module = _module(function)
            with suppress(InputError):  # a notebook's function has a case too, which replays from Python
                module = importable_name(module)
            reference = f"{module}:{getattr(function, '__qualname__', '<object>')}"
            found.append(cls(name=layer.name, reference=reference, neutral=layer.kind.neutral, limit=layer.kind.limit))
        return tuple(found)

    def build(self, imported: frozenset[str]) -> Perturbation:
        if not REFERENCE.fullmatch(self.reference):
            raise InputError(
                f"{self.reference} is not at the top level of a module. Move it there and test again, or replay the "
                "case from Python, with own=[the perturbation]."
            )
        function = allowed_function(self.reference, imported)
        return from_function(function, self.limit, name=self.name, neutral=self.neutral, limit=self.limit)


def require_importable(perturbation: Perturbation | None) -> None:
    """Another process gets a function by its name, which must lead to that very function."""
    for layer, function in _functions(perturbation):
        if getattr(sys.modules.get(_module(function)), getattr(function, "__qualname__", ""), None) is not function:
            raise InputError(
                f"Workers cannot import the perturbation {layer.name}. "
                "Define it with `def` at the top level of a module, or test without workers."
            )


def modules_behind(perturbation: Perturbation | None, env_id: str | None) -> list[str]:
    """The modules, outside Gymnasium and ALE, that define a perturbation's functions and an environment."""
    modules = [_module(function) for _, function in _functions(perturbation)]
    if env_id is not None:
        module, _, name = env_id.rpartition(":")
        if not module and (entry := gymnasium.registry.get(name)):
            maker = entry.entry_point
            module = maker.partition(":")[0] if isinstance(maker, str) else _module(maker)
        modules.append(module)
    return [module for module in dict.fromkeys(modules) if module and not module.startswith(("gymnasium.", "ale_py."))]


def as_option(module: str) -> str:
    """What to pass to --import in the current folder: a path for a loose file, such as a test's, or else the name."""
    if "." not in module and (path := _file(module)) and path.name != "__init__.py":
        with suppress(ValueError):
            return str(path.relative_to(Path.cwd()))
        return str(path)
    return module


def source_digest(perturbation: Perturbation | None, env_id: str) -> str:
    """Changes when a file behind them is edited, and every time for a closure, whose file does not say what it does."""
    if not all(REFERENCE.fullmatch(function.reference) for function in Function.all_in(perturbation)):
        return uuid4().hex
    files = (path for module in modules_behind(perturbation, env_id) if (path := _file(module)) and path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
