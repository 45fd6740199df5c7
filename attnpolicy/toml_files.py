"""Reading the TOML files that users write: suites and sweeps."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import Settings, Stored, problems

MAX_BYTES = 2**20


class Table(Settings):
    model_config = ConfigDict(strict=True)


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where a mistake is."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{place}: {problems(error)}.") from None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def require_keys(table: Mapping[str, Any], *known: Iterable[str]) -> None:
    names = {name for group in known for name in group}
    if unknown := [key for key in table if key not in names]:
        raise UnknownNameError("key", unknown[0], names)


def read_table(path: Path, kind: str, form: type[Stored]) -> dict[str, Any]:
    """Return a file's top table, once its version and its keys are known to be those of `form`."""
    if not path.is_file():
        raise InputError(f"There is no {kind} file {path}. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than a {kind} can be, which is {MAX_BYTES:,} bytes.")
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    with within(str(path)):
        if isinstance(version := table.get("version"), int) and version > form.model_fields["version"].default:
            raise InputError(f"It has format version {version}, which is newer than this release. Upgrade attnpolicy.")
        require_keys(table, form.model_fields)
    return table
