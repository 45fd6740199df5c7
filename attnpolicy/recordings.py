"""Recordings: a video, images or an array file, as a stream of RGB frames that is never silently cut or reordered."""

import re
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
from natsort import natsorted, ns
from PIL import Image

from attnpolicy.arrays import ArrayFile
from attnpolicy.arrays import write_recording as write_recording
from attnpolicy.errors import InputError
from attnpolicy.frames import MAX_SIDE, Floats, Pixels
from attnpolicy.images import MAX_PIXELS, decode
from attnpolicy.videos import decode_video, scan

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM", "AVIF", "GIF")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pnm", ".avif"}
UNDECODED = {".heic", ".heif", ".jxl", ".dng", ".exr"}  # pictures too, so never passed over as stray files
MAX_IMAGE_PIXELS = MAX_SIDE**2  # above a phone's 50 megapixels
MAX_IMAGE_BYTES = 2**29
UNDECODABLE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    LookupError,
    TypeError,
    Warning,
    Image.DecompressionBombError,
)


@dataclass(frozen=True, eq=False)
class Recording:
    """`frames()` starts a fresh stream of uint8 RGB [height, width, 3], all of one size. Damage raises InputError."""

    path: Path
    frames: Callable[[], Generator[Pixels]] = field(repr=False)
    rate: float | None = None  # frames a second, where the file says
    length: int | None = None  # for showing progress: a trimmed video has a few frames fewer
    starts: frozenset[int] = frozenset({0})  # the frames that begin an episode
    rewards: Floats | None = field(default=None, repr=False)  # what came with each frame, in our own recordings


def open_recording(path: Path | str, *, any_images: bool = False) -> Recording:
    """Open a video, an image, an .npz or .npy file, a folder of images, or those of them that match `folder/rgb*`.

    `any_images` takes a folder as a collection, whose pictures may differ in size and need no order.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        return _open_folder(path, path, "*", any_images)
    if not path.exists() and set("*?[") & set(path.name) and path.parent.is_dir():
        return _open_folder(path, path.parent, path.name, any_images)
    if not path.is_file():
        raise InputError(f"There is no file or folder {path}.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if not start:
        raise InputError(f"{path} is empty.")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the recording with: git lfs pull")
    if start.startswith((b"PK", b"\x93NUMPY")):
        return _open_arrays(path, ArrayFile(path, zipped=start.startswith(b"PK")))
    if path.suffix.lower() in (*SUFFIXES, *UNDECODED, ".gif"):
        return _open_images(path, [path])
    figures = scan(path)
    _require_size(path, figures.height, figures.width)
    rate = figures.rate if 0 < figures.rate <= 10_000 else None
    return Recording(path, partial(_one_size, [path], decode_video), rate, figures.packets)


def _require_size(path: Path, height: int, width: int, pixels: int = MAX_PIXELS) -> None:
    if max(height, width) > MAX_SIDE or height * width > pixels:
        raise InputError(
            f"{path} has frames of {width} by {height}. Scale them down to {MAX_SIDE} a side and {pixels:,} pixels."
        )


def _one_size(paths: Sequence[Path], read: Callable[[Path], Generator[Pixels]]) -> Generator[Pixels]:
    first: tuple[int, ...] = ()
    for path in paths:
        with closing(read(path)) as frames:
            for frame in frames:
                first = first or frame.shape
                if frame.shape != first:
                    raise InputError(
                        f"{path} has a frame of {frame.shape[1]} by {frame.shape[0]}, but {paths[0].name} begins with "
                        f"{first[1]} by {first[0]}. A recording has one size: resize or remove the odd frames."
                    )
                yield frame


def _open_arrays(path: Path, arrays: ArrayFile) -> Recording:
    _require_size(path, *arrays.size)
    starts = {0}
    for name, offset in (("episode_starts", 0), ("dones", 1)):
        if (flags := arrays.column(name)) is not None:
            starts |= set((np.flatnonzero(flags) + offset).tolist()) - {arrays.length}
            break
    rewards = arrays.column("arrival_rewards")
    if rewards is not None and not np.isfinite(rewards := rewards.astype(np.float32)).all():
        raise InputError(f"{path}: 'arrival_rewards' must hold finite numbers.")
    rate = arrays.about.rate if arrays.about else None
    return Recording(path, arrays.frames, rate, arrays.length, frozenset(starts), rewards)


def _open_folder(path: Path, folder: Path, pattern: str, any_images: bool) -> Recording:
    try:
        shown = [entry for entry in folder.iterdir() if entry.name[0] != "." and fnmatchcase(entry.name, pattern)]
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
    images = [entry for entry in shown if entry.suffix.lower() in SUFFIXES | UNDECODED and not entry.is_dir()]
    if not images:
        other = f" To read a file or folder in it, name that, such as {min(shown)}." if shown else ""
        raise InputError(f"{path} holds no images.{other}")
    # 1.25 comes before 1.5, unless a name such as 1.10 shows that the point only parts two counters.
    decimal = not any(re.search(r"\d\.\d+0(?!\d)", image.stem) for image in images)
    padded = partial(re.sub, r"(?<=\d)\.\d+", lambda fraction: fraction[0].ljust(30 * decimal, "0"))
    images = natsorted(images, key=lambda image: padded(image.stem), alg=ns.IGNORECASE)
    if any_images:
        return replace(_open_images(path, images), frames=lambda: (page for image in images for page in _pages(image)))
    _require_one_sequence(folder, images)
    return _open_images(path, images)


def _require_one_sequence(folder: Path, images: Sequence[Path]) -> None:
    """Refuse rgb_1 beside depth_1, 1.png beside 1.jpg, and plot.png among numbered frames."""
    numbered: dict[tuple[str, ...], Path] = {}
    plain = []
    fix = f"Remove what does not belong, or choose by a pattern, such as '{folder / 'frame*.png'}'."
    for image in images:
        parts = re.findall(r"\d+(?:\.\d+)?", image.stem)
        numbers = tuple(part.lstrip("0") for part in parts)
        if not numbers:
            plain.append(image)
        elif numbered.setdefault(numbers, image) != image:
            raise InputError(
                f"{image} and {numbered[numbers].name} have the same number, so they are not one sequence. {fix}"
            )
    if plain and numbered:
        raise InputError(f"{plain[0]} has no number, so its place among the numbered frames is not known. {fix}")


def _open_images(path: Path, images: Sequence[Path]) -> Recording:
    for image in images:
        if image.suffix.lower() in UNDECODED:
            raise InputError(f"{image} is in a format that cannot be decoded. Convert it to JPEG or PNG.")
    length = sum(1 for _ in _pages(images[0])) + len(images) - 1
    return Recording(path, partial(_one_size, images, _pages), length=length)


def _as_tiff(path: Path, picture: Image.Image) -> bytes:
    """One picture in a form that `decode` takes, so that all are turned into frames alike."""
    _require_size(path, picture.height, picture.width, MAX_IMAGE_PIXELS)
    picture.convert().save(file := BytesIO(), "TIFF", compression="raw")
    return file.getvalue()


def _pages(path: Path) -> Generator[Pixels]:
    """An image, or each picture of an animation or a TIFF stack."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"{path} is not an image file of at most {MAX_IMAGE_BYTES >> 20} MB.")
        data = path.read_bytes()
        first = decode(data, FORMATS, str(path), MAX_IMAGE_PIXELS)
        _require_size(path, first.shape[0], first.shape[1], MAX_IMAGE_PIXELS)
        with Image.open(BytesIO(data), formats=FORMATS) as image:
            if image.format == "GIF" and not data.rstrip(b"\0").endswith(b";"):
                raise EOFError("it has no end mark")
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Corrupt EXIF|Possibly corrupt")  # all Pillow says of a cut TIFF stack
                count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # a phone's JPEG holds previews
            yield first
            for number in range(1, count):
                image.seek(number)
                yield decode(_as_tiff(path, image), ["TIFF"], str(path), MAX_IMAGE_PIXELS)
    except InputError:
        raise
    except UNDECODABLE as error:
        raise InputError(f"{path} cannot be read: {error}. Is the file complete?") from None
