"""The Open Inference Protocol's tensors, as arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import InputError
from attnpolicy.inference_messages import DATATYPES

INPUTS = {"frame": ("UINT8", "BYTES"), "observation": ("UINT8",), "reward": ("FP32",)}


def read_inputs(request: Any) -> dict[str, NDArray[Any] | bytes]:
    """A request's inputs by name. A BYTES input has one element, which is returned."""
    raw = request.raw_input_contents
    if raw and (len(raw) != len(request.inputs) or any(tensor.HasField("contents") for tensor in request.inputs)):
        raise InputError("Give every input in `raw_input_contents`, in order, or every one in its `contents`.")
    inputs: dict[str, NDArray[Any] | bytes] = {}
    for at, tensor in enumerate(request.inputs):
        if tensor.name not in INPUTS or tensor.name in inputs:
            raise InputError(f"The input {tensor.name[:100]!r} is unknown or repeated. Inputs: {', '.join(INPUTS)}.")
        if tensor.datatype not in INPUTS[tensor.name]:
            raise InputError(f"The input {tensor.name} is {INPUTS[tensor.name][0]}, not {tensor.datatype[:20]!r}.")
        read = _element if tensor.datatype == "BYTES" else _array
        inputs[tensor.name] = read(tensor, raw[at] if raw else None)
    return inputs


def _element(tensor: Any, raw: bytes | None) -> bytes:
    if raw is None and len(tensor.contents.bytes_contents) == 1:
        return bytes(tensor.contents.bytes_contents[0])
    if raw is None or int.from_bytes(raw[:4], "little") != len(raw) - 4:
        raise InputError(f"As BYTES, the input {tensor.name} is one element: a JPEG or PNG file.")
    return raw[4:]


def _array(tensor: Any, raw: bytes | None) -> NDArray[Any]:
    dtype, field = DATATYPES[tensor.datatype]
    shape = tensor.shape[:8]
    if raw is None:
        wide = np.array(getattr(tensor.contents, field), np.uint32 if dtype == "u1" else dtype)
        if dtype == "u1" and (wide > 255).any():
            raise InputError(f"The input {tensor.name} has values above 255.")
        raw = wide.astype(dtype).tobytes()
    if len(tensor.shape) > 4 or min(shape, default=1) < 1 or math.prod(shape) * np.dtype(dtype).itemsize != len(raw):
        raise InputError(f"The input {tensor.name} has {len(raw)} bytes, which is not {tensor.datatype} {shape}.")
    return np.frombuffer(raw, dtype).reshape(shape)


def add_output(response: Any, name: str, datatype: str, rows: list[Any]) -> None:
    """Always raw: tritonclient reads no other form."""
    if datatype == "BYTES":
        shape, raw = (len(rows),), b"".join(len(row).to_bytes(4, "little") + row for row in rows)
    else:
        array = np.array(rows, DATATYPES[datatype][0])
        shape, raw = array.shape, array.tobytes()
    response.outputs.add(name=name, datatype=datatype, shape=shape)
    response.raw_output_contents.append(raw)


def parameter(request: Any, name: str, *kinds: str) -> Any:
    """A request's parameter, or None. `kinds` are the fields that it may come in."""
    if name not in request.parameters:
        return None
    kind = request.parameters[name].WhichOneof("parameter_choice")
    if kind not in kinds:
        raise InputError(f"The parameter {name} is {' or '.join(kinds)}, not {kind}.")
    return getattr(request.parameters[name], kind)
