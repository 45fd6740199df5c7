"""One process at a time in a run's or a sweep's folder."""

from contextlib import AbstractContextManager
from pathlib import Path

from filelock import FileLock, Timeout

from attnpolicy.errors import InputError
from attnpolicy.files import writable

LOCK = ".lock"


def holding(folder: Path, rival: str) -> AbstractContextManager[object]:
    """Make the folder and lock it. `rival` begins the message if it is taken."""
    try:
        return FileLock(writable(folder) / LOCK).acquire(blocking=False)
    except Timeout:
        raise InputError(f"{rival} in {folder}. Stop it, or choose another --out.") from None
