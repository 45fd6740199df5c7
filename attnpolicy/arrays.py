"""Frames in NumPy's .npz and .npy files, read and written one at a time. Nothing is ever unpickled."""

import gzip
import lzma
import math
import shutil
import zlib
from array import array
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from tokenize import TokenError
from typing import IO, Any, NamedTuple
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from pydantic import PositiveFloat

from attnpolicy.errors import InputError
from attnpolicy.files import replacing
from attnpolicy.frames import Pixels, require_frame
from attnpolicy.spec import Stored

FRAME_NAMES = ("frames", "observations", "obs", "images")
MAX_ARRAYS = 1000
MAX_FRAMES = 20_000_000  # a week at 30 a second
ABOUT = "attnpolicy"  # the array that holds `About` as JSON
DAMAGE = (BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError, OSError, SyntaxError, TokenError)


class About(Stored):
    """What our own recordings say about themselves."""

    rate: PositiveFloat | None = None


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]


class ArrayFile:
    """A file's array of frames, and the small arrays beside it."""

    def __init__(self, path: Path, zipped: bool) -> None:
        self._path, self._zipped = path, zipped
        self._headers: dict[str, _Header] = {}
        for name in self._names():
            with self._open(name) as (_, header):
                self._headers[name] = header
        self.about = self._about()
        self._name = self._choose()
        self.length = self._headers[self._name].shape[0]
        self._stored, self._channels_first = self._layout(self._headers[self._name])
        self.size = self._stored[1:] if self._channels_first else self._stored[:2]

    def frames(self) -> Generator[Pixels]:
        with self._open(self._name) as (file, _):
            for _index in range(self.length):
                frame = np.frombuffer(_read(file, math.prod(self._stored)), np.uint8).reshape(self._stored)
                frame = frame.transpose(1, 2, 0) if self._channels_first else frame
                if frame.shape[2] == 4 and frame[..., 3].min() < 255:
                    raise self._refusal("has four channels that are not opaque RGBA, so they may be a stack")
                yield np.repeat(frame, 3, axis=2) if frame.shape[2] == 1 else frame[..., :3].copy()
            if file.read(1):  # reaching the end also checks the checksum
                raise ValueError("it has more data than its header says")

    def column(self, name: str) -> NDArray[Any] | None:
        """An array with one number for each frame, or None if the file has none of that name."""
        if name not in self._headers:
            return None
        shape, _, dtype = self._headers[name]
        if shape not in ((self.length,), (self.length, 1)) or dtype.kind not in "biuf":
            raise InputError(
                f"{self._path}: {name!r} must hold one number for each of the {self.length:,} frames, "
                f"but is {dtype} of shape {shape}."
            )
        with self._open(name) as (file, _):
            return np.frombuffer(_read(file, self.length * dtype.itemsize), dtype)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except DAMAGE as error:
            raise InputError(f"{self._path} is damaged or cut short: {str(error)[:200]}. Copy it again.") from None

    def _names(self) -> list[str]:
        if not self._zipped:
            return ["frames"]
        with self._reading(), ZipFile(self._path) as archive:
            names = [n[:-4] for n in archive.namelist() if n.endswith(".npy") and not n.startswith("__MACOSX/")]
        if not 0 < len(names) <= MAX_ARRAYS:
            raise InputError(
                f"{self._path} holds {len(names):,} NumPy arrays. Save the frames as one, with "
                "numpy.savez(path, frames=numpy.stack(frames)). If it is a zip of images, unpack it."
            )
        return names

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[IO[bytes], _Header]]:
        with (
            self._reading(),
            self._path.open("rb") as whole,
            ZipFile(whole).open(f"{name}.npy") if self._zipped else whole as file,
        ):
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            yield file, _Header(*read_header(file))

    def _about(self) -> About | None:
        header = self._headers.get(ABOUT)
        if header is None or header.dtype.kind != "S" or header.dtype.itemsize > 2**20:
            return None
        with self._open(ABOUT) as (file, _):
            return About.from_json(_read(file, header.dtype.itemsize), str(self._path))

    def _choose(self) -> str:
        pictures = [name for name, header in self._headers.items() if len(header.shape) > 2]
        usual = [name for name in FRAME_NAMES if name in pictures]
        if usual or len(pictures) == 1:
            return (usual or pictures)[0]
        held = ", ".join(f"{name!r:.40} ({h.dtype} {h.shape})" for name, h in list(self._headers.items())[:6])
        raise InputError(
            f"{self._path} has {'several arrays that could be' if pictures else 'no array of'} frames: {held}. "
            "Save them as uint8 [frames, height, width, 3] with numpy.savez(path, frames=...)."
        )

    def _layout(self, header: _Header) -> tuple[tuple[int, ...], bool]:
        """One frame's three axes as stored, and whether the channels come first."""
        if header.dtype != np.uint8:
            raise self._refusal(f"is {header.dtype}, whose range of brightness is not known")
        if header.fortran:
            raise self._refusal("is in Fortran order, which numpy.ascontiguousarray undoes")
        if not 0 < self.length <= MAX_FRAMES or min(header.shape) < 1:
            raise self._refusal(f"must hold 1 to {MAX_FRAMES:,} frames")
        shape = header.shape[1:]
        if len(shape) == 4 and shape[0] == 1:  # from a vector of one environment
            shape = shape[1:]
        match shape:
            case (_, _, 3) if self.about:
                return shape, False
            case (height, width) if width > 4:
                return (height, width, 1), False
            case (height, _, 1 | 3 | 4) if height > 4:
                return shape, False
            case (1 | 3, _, width) if width > 4:
                return shape, True
        raise self._refusal("does not show which axes are time, space and colour")

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._path}: the array {self._name!r:.40} of shape {self._headers[self._name].shape} {cause}. "
            "Save single frames as uint8 RGB [frames, height, width, 3], or grey [frames, height, width]."
        )


def _read(file: IO[bytes], size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise EOFError("an array ends early")
    return data


class Recorder:
    """Takes a recording's frames as they come."""

    def __init__(self, spool: gzip.GzipFile) -> None:
        self._spool = spool
        self.shape: tuple[int, ...] = ()
        self.starts, self.actions, self.rewards = array("b"), array("i"), array("f")

    def add(self, frame: Pixels, *, start: bool = False, action: int = -1, reward: float = 0.0) -> None:
        """`start` begins an episode. `action` was chosen on this frame, and `reward` came with it."""
        if require_frame(frame).shape != (self.shape or frame.shape):
            raise InputError(f"A recording's frames have one size, but {frame.shape} follows {self.shape}.")
        self.shape = frame.shape
        self._spool.write(np.ascontiguousarray(frame).data)
        self.starts.append(bool(start or not self.starts))
        self.actions.append(action)
        self.rewards.append(reward)


@contextmanager
def write_recording(path: Path | str, rate: float | None = None) -> Iterator[Recorder]:
    """Write a lossless .npz in constant memory. It appears, whole, when the block ends without an error."""
    path = Path(path)
    if path.suffix.lower() != ".npz":
        raise InputError(f"{path} does not name a recording. End it in .npz.")
    # An array's header gives its length, so the frames wait in a nameless file until that is known.
    with replacing(path) as scratch, TemporaryFile(dir=path.parent) as waiting:
        with gzip.GzipFile(fileobj=waiting, mode="wb", compresslevel=1) as spool:
            yield (recorder := Recorder(spool))
        if not recorder.starts:
            raise InputError(f"There are no frames to write to {path}.")
        waiting.seek(0)
        beside: dict[str, NDArray[Any]] = {
            ABOUT: np.array(About(rate=rate).model_dump_json().encode()),
            "episode_starts": np.array(recorder.starts, bool),
            "actions": np.array(recorder.actions),
            "arrival_rewards": np.array(recorder.rewards),
        }
        with ZipFile(scratch, "w", ZIP_DEFLATED, compresslevel=4) as archive:
            with archive.open("frames.npy", "w", force_zip64=True) as file:
                shape = len(recorder.starts), *recorder.shape
                npy.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
                shutil.copyfileobj(gzip.GzipFile(fileobj=waiting, mode="rb"), file)
            for name, values in beside.items():
                with archive.open(f"{name}.npy", "w") as file:
                    npy.write_array(file, values, allow_pickle=False)
