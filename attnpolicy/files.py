"""Writing files so that a crash leaves the old contents or the new, never a part."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile

from attnpolicy.errors import InputError

PARTIAL_PREFIX = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block ends without an error."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    _make_folder(path.parent)
    scratch = path.with_name(f"{PARTIAL_PREFIX}{token_hex(8)}{path.suffix}")  # encoders go by the suffix
    try:
        yield scratch
        with scratch.open("r+b") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def writable(folder: Path) -> Path:
    """Make a folder and try it, so that one that cannot be written does not cost a whole run."""
    _make_folder(folder)
    TemporaryFile(dir=folder).close()
    return folder


def _make_folder(folder: Path) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a folder is needed. Choose another name.")
    folder.mkdir(parents=True, exist_ok=True)
