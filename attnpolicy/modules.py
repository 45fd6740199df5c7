"""Importing a module or function that the user named, and saying where their code went wrong."""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from attnpolicy.errors import InputError, UnknownNameError


def look_in(folder: Path) -> None:
    """Let imports find a folder's files. It comes last, so that none of them stands in for a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def find_module(place: str) -> ModuleType:
    """Import `package.module`, looking in the current folder too, or `path/to/file.py`."""
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"There is no file {place}. Check the path.")
    folder, name = (file.parent, file.stem) if file else (Path.cwd(), place)
    look_in(folder)
    try:
        module = import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {name!r}, installed or in {folder}. Check its name.") from None
        raise blame(f"Importing {name}", error) from error
    meant, found = folder / f"{name}.py", getattr(module, "__file__", None)
    if meant.is_file() and not (found and meant.samefile(found)):
        raise InputError(f"{meant} has the name of another Python module, {found or name}. Rename the file.")
    return module


def find_function(name: str) -> Callable[..., Any]:
    """Import `module:function` or `path/to/file.py:function`."""
    place, _, attribute = name.rpartition(":")
    module = find_module(place)
    try:
        function: Callable[..., Any] = attrgetter(attribute)(module)
    except AttributeError:
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UnknownNameError(f"function in {module.__name__} named", attribute, offered) from None
    if not callable(function):
        raise InputError(f"{name} is a {type(function).__name__}. Name a function.")
    return function


def blame(who: str, error: BaseException) -> InputError:
    """Say what the user's code raised, and in which of its lines: the first is theirs, the last may be a library's."""
    _, *calls = traceback.extract_tb(error.__traceback__)  # without our own, which caught it
    files = [call for call in calls if "importlib" not in call.filename]
    own = [call for call in files if call.filename == files[0].filename]
    where = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
    return InputError(f"{who} raised {type(error).__name__}{where}: {error}")
