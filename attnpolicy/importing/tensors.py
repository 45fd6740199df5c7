"""The tensors in a file that `torch.save` wrote, read without PyTorch and without unpickling.

Its pickle is only taken apart. A name in it stays a string and a call stays a list: nothing is looked up or run.
"""

import math
import pickletools
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import numpy as np

from attnpolicy.frames import Floats

from .graphs import MAX_BYTES

MAX_PICKLE = 2**20  # bytes; it holds names and shapes, at about 150 bytes a tensor
STORAGES = {"torch FloatStorage": "<f4", "torch DoubleStorage": "<f8", "torch HalfStorage": "<f2"}
LITERALS = ("BININT", "BININT1", "BININT2", "LONG1", "BINUNICODE", "GLOBAL", "NONE", "NEWTRUE", "NEWFALSE")
GROUPS = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "REDUCE": 2}


def member(archive: ZipFile, name: str, limit: int = MAX_BYTES) -> bytes:
    """Read one file of a zip, unless it unpacks to more than `limit` bytes."""
    if (size := archive.getinfo(name).file_size) > limit:
        raise ValueError(f"{name} has more than {limit:,} bytes")
    with archive.open(name) as stream:
        return stream.read(size)


def _entries(pickled: bytes) -> dict[str, Any]:
    """Every item that a pickle sets in a dictionary, with its value as nested lists."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    entries: dict[str, Any] = {}

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for opcode, argument, _ in pickletools.genops(pickled):
        match opcode.name:
            case name if name in (*LITERALS, "EMPTY_DICT"):
                stack.append(argument)
            case name if name in GROUPS:
                stack.append(take(GROUPS[name]))
            case "MARK":
                marks.append(len(stack))
            case "TUPLE":
                stack.append(take(len(stack) - marks.pop()))
            case "SETITEM" | "SETITEMS":
                items = take(2 if opcode.name == "SETITEM" else len(stack) - marks.pop())
                entries.update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "BUILD":
                stack.pop()
            case "PROTO" | "BINPERSID" | "STOP":
                pass
            case name:
                raise ValueError(f"its weights hold more than tensors (the pickle instruction {name})")
    return entries


def read_tensors(data: bytes) -> dict[str, Floats]:
    """The floating-point tensors of a saved state dictionary, by name."""
    if not data.startswith(b"PK"):
        raise ValueError("its weights are not in the format of PyTorch 1.6 and later")
    tensors, room = {}, MAX_BYTES
    with ZipFile(BytesIO(data)) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        if f"{folder}/byteorder" in archive.namelist() and member(archive, f"{folder}/byteorder") != b"little":
            raise ValueError("its weights were saved on a big-endian machine")
        for name, value in _entries(member(archive, f"{folder}/data.pkl", MAX_PICKLE)).items():
            match name, value:
                case str(), [
                    "torch._utils _rebuild_tensor_v2",
                    [["storage", str(kind), str(key), *_], int(offset), [*shape], [*strides], *_],
                ] if kind in STORAGES:
                    flat = np.frombuffer(member(archive, f"{folder}/data/{key}", room), STORAGES[kind])
                    room -= flat.nbytes
                    tensors[name] = _view(flat, offset, shape, strides)
    return tensors


def _view(flat: Any, offset: int, shape: list[Any], strides: list[Any]) -> Floats:
    numbers = (offset, *shape, *strides)
    if (
        len(shape) > 8
        or not all(isinstance(n, int) and 0 <= n < 2**31 for n in numbers)
        or math.prod(shape) > flat.size
    ):
        raise ValueError("a tensor does not fit its data")
    steps = [stride * flat.itemsize for stride in strides]
    return np.ndarray(shape, flat.dtype, flat, offset * flat.itemsize, steps).astype(np.float32)  # it checks bounds
