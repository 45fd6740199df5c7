"""Decoding video in a child process, which is the only place where FFmpeg's complaints can be heard.

OpenCV reports damage as the end of the file, or hides it and drops frames. FFmpeg's log tells the two apart.
"""

import itertools
import os
import re
import struct
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import InputError

# Containers that hold their own frames. Others, such as playlists, would have FFmpeg open further files and addresses.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,h264,hevc,mjpeg,jpeg_pipe"
SETTINGS = {
    "OPENCV_FFMPEG_CAPTURE_OPTIONS": f"format_whitelist;{CONTAINERS}|protocol_whitelist;file",
    "OPENCV_FFMPEG_LOGLEVEL": "24",  # warnings and errors, each after "[OPENCV:FFMPEG:level]"
    "OPENCV_FFMPEG_READ_ATTEMPTS": "1000000",  # packets of sound and telemetry between two frames
}
TROUBLE = re.compile(r"^\[OPENCV:FFMPEG:(?:(?:00|08|16)\] (.+)|24\] (.*corrupt.*))", re.MULTILINE)
# What whole files from webcams, phones and editors draw from FFmpeg.
HARMLESS = re.compile(r"APP fields|chapter track|SEI |mmco: unref|co located POCs|reference frames .* exceeds")
# A stream that was joined between keyframes begins with frames that no player can show.
JOINED_LATE = re.compile(r"non-existing [PS]PS|PPS id out of range|decode_slice_header|no frame!|reference picture")
SIZE = struct.Struct("<II")  # height and width, ahead of each frame
FIGURES = struct.Struct("<IIQd")
UNREADABLE, SHORT = 3, 4  # the child's exit statuses


class Figures(NamedTuple):
    height: int
    width: int
    packets: int  # the number of frames, but for any that an editor trimmed without removing
    rate: float


def scan(path: Path) -> Figures:
    """Read the file through without decoding it, which finds a missing end in a moment."""
    with _child("scan", path) as child:
        figures = child.output.read()
        child.finish(0)
    return Figures(*FIGURES.unpack(figures))


def decode_video(path: Path) -> Generator[NDArray[np.uint8]]:
    """Yield each frame once, upright, as RGB. Damage raises InputError, at the latest in place of the end."""
    with _child("decode", path) as child:
        for count in itertools.count():
            if len(size := child.output.read(SIZE.size)) < SIZE.size:
                child.finish(count)
                return
            frame = np.empty((*SIZE.unpack(size), 3), np.uint8)
            if child.output.readinto(frame.data) < frame.size:  # type: ignore[attr-defined]
                child.finish(count)
            child.listen(count)
            yield frame


class _Child(NamedTuple):
    path: Path
    process: subprocess.Popen[bytes]
    output: IO[bytes]
    log: IO[str]

    def listen(self, count: int) -> None:
        for error, warning in TROUBLE.findall(self.log.read()):
            if "not on whitelist" in error:
                raise self._unreadable()
            if not (HARMLESS.search(error) or (count == 0 and JOINED_LATE.search(error))):
                raise self._damaged(count, f'FFmpeg says "{(error or warning).strip()[:200]}"')

    def finish(self, count: int) -> None:
        status = self.process.wait()
        self.listen(count)
        if status == UNREADABLE:
            raise self._unreadable()
        if status:
            raise self._damaged(count, "frames are missing" if status == SHORT else f"the decoder ended with {status}")

    def _unreadable(self) -> InputError:
        return InputError(
            f"{self.path} is not a recording that can be read. Use a video (MP4, MOV, MKV, WebM, AVI, MPEG, TS, FLV, "
            "or raw H.264, H.265 or MJPEG), an image, a folder of images or an .npz file."
        )

    def _damaged(self, count: int, cause: str) -> InputError:
        fix = "Copy it again, or keep what is left of it with: ffmpeg -i FILE -c:v ffv1 mended.mkv"
        if "moov atom" in cause:
            fix = "An MP4 cannot be read without its end. Copy it again, or record to MKV, which can."
        return InputError(
            f"{self.path} is damaged or cut short{f' after frame {count:,}' if count else ''}: {cause}. {fix}"
        )


@contextmanager
def _child(job: str, path: Path) -> Iterator[_Child]:
    command = [sys.executable, "-P", "-u", "-m", __name__, job, str(path.absolute())]  # so never read as a URL
    with TemporaryDirectory() as folder:
        name = Path(folder, "log")
        with (
            name.open("wb") as written,
            name.open(encoding="utf-8", errors="replace") as log,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=written, env=os.environ | SETTINGS
            ) as process,
        ):
            assert process.stdout is not None
            try:
                yield _Child(path, process, process.stdout, log)
            finally:
                process.kill()


def _work(job: str, path: Path, output: IO[bytes]) -> int:
    """The child's part. Returns its exit status."""
    settings = [cv2.CAP_PROP_FORMAT, -1] if job == "scan" else [cv2.CAP_PROP_N_THREADS, 2]
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, settings)
    capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
    count, rate = 0, capture.get(cv2.CAP_PROP_FPS)
    latest = longest = 0.0  # the last frame's time and the longest wait for one, in frames
    while capture.grab():
        count += 1
        time = capture.get(cv2.CAP_PROP_POS_MSEC) * rate / 1000
        latest, longest = max(latest, time), max(longest, time - latest)
        if job == "decode":
            frame = cv2.cvtColor(capture.retrieve()[1], cv2.COLOR_BGR2RGB)
            output.write(SIZE.pack(*frame.shape[:2]))
            output.write(frame.data)
    if not count:
        return UNREADABLE
    if job == "scan":
        height, width = (int(capture.get(side)) for side in (cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_WIDTH))
        output.write(FIGURES.pack(height, width, count, rate))
    with path.open("rb") as file:
        start = file.read(200)
    if start.startswith(b"RIFF"):  # FFmpeg passes over an AVI's lost frames in silence, but the header counts them
        short = job == "decode" and max(count, latest + longest + 0.5) < capture.get(cv2.CAP_PROP_FRAME_COUNT)
    else:  # a transport stream has no header, but its packets have one size
        short = start[::188] == b"GG" and path.stat().st_size % 188 > 0
    return SHORT if short or capture.grab() else 0


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # OpenCV prints FFmpeg's log to standard output
        sys.exit(_work(sys.argv[1], Path(sys.argv[2]), pipe))
