"""Reading an ONNX file from anywhere, and looking into its graph."""

from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper, version_converter

from attnpolicy.errors import InputError
from attnpolicy.spec import METADATA_KEY

from .feeding import FREE, Port

Part = TypeVar("Part", bound=Message)

MAX_BYTES = 2**30  # of a model with its weights
OLDEST_OPSET = 11  # that has the operators that go round a network; older graphs are converted
DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
RANDOM = ("Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def parts(message: Message, kind: type[Part]) -> Iterator[Part]:
    """Everything of one kind in a message, however deep: in branches, functions and attributes too."""
    if isinstance(message, kind):
        yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is not None:
            value = getattr(message, field.name)
            for inner in value if field.is_repeated else [value] * message.HasField(field.name):
                yield from parts(inner, kind)


def read_onnx(path: Path, data: bytes) -> tuple[ModelProto, set[Path]]:
    """Parse a file and take in its external weights. Return it with the other files that it used."""
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        model = ModelProto()
    if not model.graph.node or not model.opset_import or any(map(_garbled, parts(model, Message))):
        raise InputError(
            f"{path} is neither an ONNX model nor a Stable-Baselines3 zip; is the file complete? "
            "For PyTorch weights, build the network in Python and call attnpolicy.importing.import_torch."
        )
    if any(entry.key == METADATA_KEY for entry in model.metadata_props):
        raise InputError(f"{path} is a policy file already. Play, test or serve it as it is.")
    used, room = set(), MAX_BYTES - len(data)
    for tensor in parts(model, TensorProto):
        if tensor.data_location == TensorProto.EXTERNAL:
            file, weights = _external(path, {entry.key: entry.value for entry in tensor.external_data}, room)
            tensor.raw_data, tensor.data_location = weights, TensorProto.DEFAULT
            used.add(file)
            room -= len(weights)
        tensor.ClearField("external_data")
    return model, used


def as_one_file(path: Path) -> bytes:
    """A model with any external weights inside it."""
    return bytes(read_onnx(path, path.read_bytes())[0].SerializeToString())


def _garbled(part: Message) -> bool:
    """Protobuf hands over text that is not UTF-8 as bytes."""
    texts = [field for field in part.DESCRIPTOR.fields if field.type == field.TYPE_STRING]
    values = [getattr(part, field.name) if field.is_repeated else [getattr(part, field.name)] for field in texts]
    return any(isinstance(text, bytes) for value in values for text in value)


def _external(path: Path, entries: dict[str, str], room: int) -> tuple[Path, bytes]:
    folder, location = path.parent.resolve(), entries.get("location", "")
    try:
        file = (folder / location).resolve()
        if Path(location).is_absolute() or not file.is_relative_to(folder):
            raise ValueError("it is outside the model's folder, or a link that leads outside")
        if not file.is_file():
            raise ValueError("there is no such file")
        size, offset = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise ValueError("the file is too short")
    except (ValueError, RuntimeError, TypeError) as error:  # a loop of links is a RuntimeError
        raise InputError(
            f"{path} keeps weights in {location[:200]!r}, but {error}. "
            "Copy its weights next to it, or save the model as one file."
        ) from None
    if length > room:
        raise InputError(f"{path} has more than {MAX_BYTES:,} bytes of weights, which is too large for a policy file.")
    with file.open("rb") as stream:
        stream.seek(offset)
        return file, stream.read(length)


def standardise(model: ModelProto, source: str) -> ModelProto:
    """Return the model as one graph of standard operators, with no notes from its exporter."""
    own = {(function.domain, function.name) for function in model.functions}
    for node in parts(model, NodeProto):
        if node.domain not in DOMAINS and (node.domain, node.op_type) not in own:
            raise InputError(
                f"{source} uses the custom operator {node.domain}.{node.op_type}, and a policy file may load no code. "
                "Export it with standard ONNX operators only, and without a runtime's optimisations."
            )
    try:
        if model.functions:
            onnx.checker.check_model(model)  # the inliner assumes a sound model
            model = inliner.inline_local_functions(model)
        if any(opset.domain in DOMAINS[:2] and opset.version < OLDEST_OPSET for opset in model.opset_import):
            model = version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # ONNX's errors share no base class
        raise InputError(f"{source} cannot be brought up to date; export it again. {error}") from None
    for part in parts(model, Message):
        for note in ("doc_string", "metadata_props"):  # exporters record source paths here
            if note in part.DESCRIPTOR.fields_by_name:
                part.ClearField(note)
    return model


def input_ports(graph: GraphProto) -> list[Port]:
    """The inputs that have to be fed. Old exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    ports = []
    for value in graph.input:
        tensor = value.type.tensor_type
        if tensor.elem_type not in helper.get_all_tensor_dtypes():
            raise InputError(f"The input {value.name!r} is not a tensor. Export the network with plain tensor inputs.")
        if value.name not in weights:
            shape = tuple(axis.dim_value if axis.dim_value > 0 else FREE for axis in tensor.shape.dim)
            ports.append(Port(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape))
    return ports


def shown_layout(graph: GraphProto, name: str) -> str | None:
    """The layout of a four-axis input that goes to a convolution, which takes its channels first."""
    layouts = {name: "nchw"}  # for each tensor, what the input would be if that tensor had its channels first
    for node in graph.node:
        layout = next((layouts[given] for given in node.input if given in layouts), None)
        if layout and node.op_type == "Conv":
            return layout
        if layout and node.op_type in ("Add", "Cast", "Clip", "Div", "Identity", "Mul", "Sub"):
            layouts[node.output[0]] = layout
        elif layout == "nchw" and node.op_type == "Transpose" and [a.ints for a in node.attribute] == [[0, 3, 1, 2]]:
            layouts[node.output[0]] = "nhwc"
    return None


def undo_argmax(graph: GraphProto) -> None:
    """Make each output that is the best action give the values that it was picked from."""
    for output in graph.output:
        name = output.name
        for node in reversed(graph.node):
            if name not in node.output or not node.input:
                continue
            if node.op_type in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
                name = node.input[0]
            elif node.op_type == "ArgMax":
                rename(graph, lambda old, action=output.name: f"{old}/picked" if old == action else old)
                graph.node.append(helper.make_node("Identity", node.input[:1], [output.name]))
                output.ClearField("type")
                break


def rename(graph: GraphProto, new: Callable[..., str]) -> None:
    """Rename the tensors that nodes take and give."""
    for node in parts(graph, NodeProto):
        for names in (node.input, node.output):
            names[:] = [name and new(name) for name in names]  # an empty name is a port left out


def stored(graph: GraphProto, name: str) -> NDArray[Any] | None:
    """The value of a weight or a constant."""
    tensors = [tensor for tensor in graph.initializer if tensor.name == name]
    for node in graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            value = helper.get_attribute_value(node.attribute[0])
            return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.array(value)
    return numpy_helper.to_array(tensors[0]) if tensors else None


def needed(graph: GraphProto, outputs: Collection[str]) -> GraphProto:
    """A copy of only the nodes and weights that lead to some tensors."""
    wanted, nodes = set(outputs), []
    for node in reversed(graph.node):
        if wanted.intersection(node.output) - {""}:
            nodes.append(node)
            wanted.update(name for inner in parts(node, NodeProto) for name in inner.input)
    return GraphProto(
        node=nodes[::-1],
        initializer=[tensor for tensor in graph.initializer if tensor.name in wanted],
        sparse_initializer=[tensor for tensor in graph.sparse_initializer if tensor.values.name in wanted],
    )


def refuse_chance(graph: GraphProto, source: str) -> None:
    """A policy that draws random numbers could not be tested, or resumed on another server."""
    for node in parts(graph, NodeProto):
        dropping = node.op_type == "Dropout" and any(node.input[2:])
        if node.op_type in RANDOM or (dropping and str(stored(graph, node.input[2])) != "False"):
            raise InputError(
                f"{source} is random: it has the operator {node.op_type}. Export it in evaluation mode, with its "
                "noise switched off, and with its Q-values or logits as an output instead of a sampled action."
            )
