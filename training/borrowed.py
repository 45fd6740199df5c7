"""Someone else's saliency model, as an ONNX file: run beside PyTorch in training, and spliced into the policy."""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.errors import InputError
from attnpolicy.importing import graphs, wrapping
from attnpolicy.importing.feeding import FREE, find_feed
from attnpolicy.importing.hints import Hints
from attnpolicy.importing.wiring import Wiring
from attnpolicy.sessions import open_session
from attnpolicy.spec import FrameSpec

OPSET = 18  # of exported policies, unless a borrowed model is newer
DOMAIN, PREFIX = "attnpolicy", "saliency/"
CONTRACT = "A saliency model takes one RGB or grey image, as floats from 0 to 1 or as bytes, and gives one map."


def _wrap(path: Path, frames: FrameSpec) -> tuple[onnx.ModelProto, FrameSpec, tuple[int, ...]]:
    """Return a model from batches of bytes to flat maps, the frames that it takes, and the shape of a map."""
    if not path.is_file() or path.stat().st_size > graphs.MAX_BYTES:
        raise InputError(f"{path} is not a file of at most {graphs.MAX_BYTES:,} bytes. Name an ONNX saliency model.")
    model = graphs.standardise(graphs.read_onnx(path, path.read_bytes())[0], str(path))
    graphs.refuse_chance(model.graph, str(path))
    ports = graphs.input_ports(model.graph)
    if len(ports) != 1 or len(ports[0].shape) != 4 or not {ports[0].shape[1], ports[0].shape[3]} & {1, 3}:
        raise InputError(f"{path} takes {', '.join(map(str, ports))}. {CONTRACT}")
    port, name = ports[0], model.graph.output[0].name
    layout = "nchw" if port.shape[1] in (1, 3) else "nhwc"
    usual = {"n": FREE, "h": frames.height, "w": frames.width}
    port = port._replace(shape=tuple(usual[a] if s == FREE else s for a, s in zip(layout, port.shape, strict=True)))
    feed = find_feed(port, Hints(layout=layout, pixel_range=1 if port.dtype.kind == "f" else 255))
    try:
        shape = open_session(model.SerializeToString(), str(path)).run([name], {port.name: port.filled(0)})[0].shape
        if model_opset(model) < OPSET:
            model = onnx.version_converter.convert_version(model, OPSET)
    except Exception as error:  # ONNX's errors share no base class
        raise InputError(f"{path} does not run on {port} at opset {OPSET}: {error}") from None
    if len(sides := tuple(size for size in shape if size > 1)) != 2:
        raise InputError(f"The first output of {path} has the shape {list(shape)}. {CONTRACT}")
    network = graphs.needed(model.graph, [name])
    wrapping.move_inside(network)
    # One row at a time, because saliency models often scale by the largest value of their whole batch.
    graph = wrapping.row_by_row(network, Wiring(feed, name, int(np.prod(sides)), {}, None, {}))
    return wrapping.as_model(graph, model), feed.frames, sides


def model_opset(model: onnx.ModelProto) -> int:
    return max(int(opset.version) for opset in model.opset_import if opset.domain in graphs.DOMAINS[:2])


class BorrowedSaliency(nn.Module):
    """In an export it leaves a placeholder, which `splice` replaces."""

    on_host = True  # so no CUDA graph can capture it

    def __init__(self, path: str, frames: FrameSpec) -> None:
        super().__init__()
        self.model, self.frames, self.sides = _wrap(Path(path).expanduser(), frames)
        self._session = open_session(self.model.SerializeToString(), path)

    def __deepcopy__(self, memo: object) -> "BorrowedSaliency":
        return self  # it never changes, and a session cannot be copied

    def forward(self, frames: Tensor) -> Tensor:  # [B, channels, h, w] from 0 to 1 -> [B, 1, *sides]
        channels, *size = self.frames.frame_shape
        image = frames if frames.shape[1] == channels else frames.mean(dim=1, keepdim=True).repeat(1, channels, 1, 1)
        # Bytes first: after resizing, PyTorch and ONNX Runtime could round a pixel differently.
        pixels = F.interpolate((255 * image + 0.25).round(), size, mode="nearest-exact").to(torch.uint8)
        if torch.compiler.is_exporting():
            shape = (pixels.shape[0], int(np.prod(self.sides)))
            flat = torch.onnx.ops.symbolic(f"{DOMAIN}::Saliency", [pixels], dtype=torch.float32, shape=shape, version=1)
        else:
            flat = torch.from_numpy(self._session.run(None, {"observation": pixels.cpu().numpy()})[0])
        return flat.to(frames.device).reshape(-1, 1, *self.sides)

    def splice(self, policy: onnx.ModelProto) -> None:
        graph, nodes = onnx.compose.add_prefix_graph(self.model.graph, PREFIX), list(policy.graph.node)
        [at] = [at for at, node in enumerate(nodes) if node.domain == DOMAIN]
        enter = onnx.helper.make_node("Identity", nodes[at].input, [graph.input[0].name])
        leave = onnx.helper.make_node("Identity", [graph.output[0].name], nodes[at].output)
        opsets = [opset for opset in policy.opset_import if opset.domain != DOMAIN]
        del policy.graph.node[:], policy.opset_import[:]
        policy.graph.node.extend([*nodes[:at], enter, *graph.node, leave, *nodes[at + 1 :]])
        policy.graph.initializer.extend(graph.initializer)
        policy.opset_import.extend(opsets)
