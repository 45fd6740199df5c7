"""The user's own modules, which travel with a job so that workers need no copy of them."""

import hashlib
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Self

from attnpolicy.errors import InputError

from .job import Files, Message, write_files

INSTALLED = {"site-packages", "dist-packages"}


def importable_name(module: str) -> str:
    """What another process must import to get this module."""
    if module != "__main__":
        return module
    main = sys.modules[module]
    if not (path := _source(main)):
        raise InputError("Workers cannot import code from a notebook or a prompt. Move it into a .py file.")
    return main.__spec__.name if main.__spec__ else path.stem


def _source(module: object) -> Path | None:
    name = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    return Path(name).absolute() if isinstance(name, str) and name.endswith(".py") else None


def _place(name: str, path: Path) -> tuple[Path, str]:
    """The folder that a module is imported from, and its file's path in there."""
    parts = [*name.split("."), *["__init__"] * (path.stem == "__init__")]
    return Path(*path.parts[: -len(parts)]), "/".join(parts) + ".py"


def _digest(module: ModuleType) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest() if (path := _source(module)) else ""


class Code(Message):
    digests: dict[str, str]  # the modules to import, in order
    sources: Files

    @classmethod
    def of(cls, modules: Iterable[str]) -> Self:
        """Take modules that are loaded and, unless they are installed, all that was imported from the same folder."""
        named = {importable_name(name): import_module(name) for name in modules}
        found = [
            (*_place(name, path), path)
            for name, module in (sys.modules | named).items()
            if (path := _source(module)) and name.partition(".")[0] not in ("attnpolicy", "__main__")
        ]
        wanted = {_source(module) for module in named.values()}
        folders = {folder for folder, _, path in found if path in wanted and folder.name not in INSTALLED}
        sources = {name: path.read_bytes() for folder, name, path in found if folder in folders and path.is_file()}
        return cls(digests={name: _digest(module) for name, module in named.items()}, sources=sources)

    def load(self, folder: Path) -> None:
        """A worker's own copy comes first, since it has its data files beside it, but it must be the same code."""
        write_files(folder, self.sources)
        sys.path += [str(Path.cwd()), str(folder)]
        for name, digest in self.digests.items():
            try:
                module = import_module(name)
            except Exception as error:
                raise InputError(f"{name} cannot be imported: {type(error).__name__}: {error}") from None
            if _digest(module) != digest:
                raise InputError(
                    f"{module.__file__} is not the {name} that this command began with. Update or remove that copy."
                )
