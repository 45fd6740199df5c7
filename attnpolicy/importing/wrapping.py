"""Putting a policy file's inputs and outputs round a network, so that it takes batches of any size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .feeding import FREE, Feed, Port
from .graphs import DOMAINS, parts, rename, stored
from .wiring import Wiring

INSIDE = "network/"  # before each of the network's own names, so that none is one of ours
IR_VERSION = 7  # the oldest that is written; before 4, weights had to be inputs


class Builder:
    """Adds nodes to a graph. An input is a tensor's name, an array, or a list of whole numbers."""

    def __init__(self, prefix: str) -> None:
        self.graph, self._prefix = GraphProto(name=prefix), prefix

    def constant(self, value: NDArray[Any] | Sequence[int]) -> str:
        name = f"{self._prefix}/constant{len(self.graph.initializer)}"
        array = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, *inputs: str | NDArray[Any] | Sequence[int], out: str = "", **attributes: Any) -> str:
        out = out or f"{self._prefix}/{operator}{len(self.graph.node)}"
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.graph.node.append(helper.make_node(operator, names, [out], **attributes))
        return out

    def cast(self, name: str, dtype: DTypeLike, out: str = "") -> str:
        return self.add("Cast", name, out=out, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transpose(self, name: str, permutation: list[int]) -> str:
        return name if permutation == sorted(permutation) else self.add("Transpose", name, perm=permutation)


def _feed_image(build: Builder, feed: Feed, image: str) -> None:
    """The graph's twin of `Feed.pixels`."""
    if feed.order is not None:
        image = build.add("Gather", image, feed.order, axis=1)
    if feed.port.dtype.kind == "f":
        image = build.cast(image, np.float32)
    if feed.divisor != 1:
        image = build.add("Div", image, np.array(feed.divisor, np.float32))
    if feed.normalised:
        image = build.add("Div", build.add("Sub", image, feed.mean), feed.std)
    if sorted(feed.layout) != sorted("nchw"):
        image = build.add("Reshape", image, feed.split)
    build.cast(build.transpose(image, feed.permutation), feed.port.dtype, out=INSIDE + feed.port.name)


def _batch_first(port: Port) -> tuple[list[int], list[int]]:
    """A port's shape with the batch first, as -1, and the permutation from that to its own."""
    shape = list(port.filled(0).shape)
    free = [axis for axis, size in enumerate(port.shape) if size == FREE]
    axes = free or [axis for axis, size in enumerate(shape[:-1] or shape) if size == 1]  # PyTorch's: [layers, 1, size]
    if not axes:
        return shape, list(range(len(shape)))
    axis = axes[-1]
    return [-1, *shape[:axis], *shape[axis + 1 :]], [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]


def _feed_port(build: Builder, port: Port, rows: str) -> None:
    shape, permutation = _batch_first(port)
    build.cast(build.transpose(build.add("Reshape", rows, shape), permutation), port.dtype, out=INSIDE + port.name)


def _around(network: GraphProto, wiring: Wiring, prefix: str = "") -> Builder:
    """The network between our inputs and our outputs, whose names get `prefix`."""
    build = Builder("import")
    _feed_image(build, wiring.feed, f"{prefix}observation")
    sizes = [port.filled(0).size for port in wiring.states]
    for port, size, end in zip(wiring.states, sizes, np.cumsum(sizes), strict=True):
        _feed_port(build, port, build.add("Slice", f"{prefix}state", [end - size], [end], [1]))
    if wiring.reward:
        _feed_port(build, wiring.reward, f"{prefix}reward")
    for name, value in wiring.constants.items():
        build.add("Identity", value, out=INSIDE + name)
    build.graph.MergeFrom(network)
    build.cast(build.add("Reshape", INSIDE + wiring.values, [-1, wiring.actions]), np.float32, out=f"{prefix}values")
    pieces = []
    for (port, output), size in zip(wiring.states.items(), sizes, strict=True):
        rows = build.transpose(INSIDE + output, np.argsort(_batch_first(port)[1]).tolist())
        pieces.append(build.cast(build.add("Reshape", rows, [-1, size]), np.float32))
    if pieces:
        build.add("Concat", *pieces, axis=1, out=f"{prefix}next_state")
    return build


def _declare(graph: GraphProto, wiring: Wiring, batch: int | str, prefix: str = "") -> GraphProto:
    def port(name: str, *shape: int, kind: int = TensorProto.FLOAT) -> ValueInfoProto:
        return helper.make_tensor_value_info(prefix + name, kind, [batch, *shape])

    graph.input.append(port("observation", *wiring.feed.frames.observation_shape, kind=TensorProto.UINT8))
    graph.output.append(port("values", wiring.actions))
    if wiring.states:
        graph.input.extend([port("state", wiring.state_size), port("reward")])
        graph.output.append(port("next_state", wiring.state_size))
    return graph


def move_inside(network: GraphProto) -> None:
    """Rename all of a network's tensors."""
    rename(network, lambda name: INSIDE + name)
    for node in parts(network, NodeProto):
        node.ClearField("name")
    named: list[ValueInfoProto | TensorProto] = [*parts(network, ValueInfoProto), *parts(network, TensorProto)]
    for value in named:
        value.name = INSIDE + value.name


def moving(graph: GraphProto) -> Iterator[NodeProto]:
    """The nodes whose results depend on the inputs' contents."""
    known = {value.name for value in graph.input}
    for node in graph.node:
        if known.intersection(node.input) and node.op_type not in ("Shape", "Size"):
            known.update(filter(None, node.output))
            yield node


def batched(network: GraphProto, wiring: Wiring) -> GraphProto:
    """The whole batch at once. Whether the network allows that has to be checked."""
    build = _around(network, wiring)
    graph = _declare(build.graph, wiring, "batch")
    for node in moving(graph) if FREE not in wiring.feed.port.shape else ():
        shape = stored(graph, node.input[1]) if node.op_type == "Reshape" else None
        if shape is not None and shape[:1].tolist() == [1]:  # the example's batch, written in by the exporter
            node.input[1] = build.constant([0 if -1 in shape else -1, *shape[1:]])
            node.ClearField("attribute")  # so that 0 copies the size
    return graph


def row_by_row(network: GraphProto, wiring: Wiring) -> GraphProto:
    """A loop that gives the network one row at a time, just as it was exported."""
    body = _declare(_around(network, wiring, "row/").graph, wiring, 1, "row/")
    build = Builder("loop")
    graph = _declare(build.graph, wiring, "batch")
    inputs = [
        build.add("Reshape", value.name, [-1, *(axis.dim_value for axis in row.type.tensor_type.shape.dim)])
        for value, row in zip(graph.input, body.input, strict=True)
    ]
    outputs = [f"rows/{value.name}" for value in graph.output]
    graph.node.append(helper.make_node("Scan", inputs, outputs, body=body, num_scan_inputs=len(inputs)))
    for rows, value in zip(outputs, graph.output, strict=True):
        build.add("Flatten", rows, out=value.name)
    return graph


def as_model(graph: GraphProto, like: ModelProto) -> ModelProto:
    opsets = [opset for opset in like.opset_import if opset.domain in DOMAINS]
    version = max(like.ir_version, IR_VERSION)
    return helper.make_model(graph, opset_imports=opsets, ir_version=version, producer_name="attnpolicy")
