"""From a checkpoint to one self-contained ONNX file, checked against PyTorch."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from attnpolicy.errors import AttnPolicyError, InputError
from attnpolicy.files import replacing
from attnpolicy.model import Carried, OnnxModel
from attnpolicy.spec import METADATA_KEY, PolicySpec

from .actor import blank_inputs
from .borrowed import OPSET, BorrowedSaliency, model_opset
from .folding import exportable
from .learner import load_weights
from .learners import make_network
from .networks import Network
from .runs import CHECKPOINT, PLAN, SALIENCY, kept_recipe, read_checkpoint, read_plan

TOLERANCE = 1e-4  # times the largest output, where that is above 1
LARGE = 2**16  # numbers in a tensor


class ExportError(AttnPolicyError):
    """The exported graph does not compute what the network does."""


def export_run(folder: Path, path: Path, half: bool = False) -> float:
    """Write a run's latest checkpoint as a policy file, and return its largest difference from PyTorch.

    With `half`, the large weights are first rounded to 16 bits. The arithmetic stays in 32.
    """
    if path.resolve() in [(folder / name).resolve() for name in (PLAN, CHECKPOINT, SALIENCY)]:
        raise InputError(f"{path} is part of the run. Name another file, such as policy.onnx.")
    recipe = kept_recipe(folder, read_plan(folder))
    progress, tensors = read_checkpoint(folder)
    network = make_network(recipe, len(progress.spec.actions))
    load_weights(network, recipe.played, tensors)
    for weights in network.parameters() if half else ():
        if weights.numel() >= LARGE:
            weights.data = weights.data.half().float()
    return export_network(network, progress.spec, tensors["samples"], path)


def export_network(network: Network, spec: PolicySpec, samples: Tensor, path: Path) -> float:
    """Write a policy file, unless it disagrees with `network` on `samples`, which are real stacks."""
    with replacing(path) as scratch:
        scratch.write_bytes(_convert(exportable(network).eval(), spec).SerializeToString())
        return _compare(network.eval(), OnnxModel(scratch), samples)


def _convert(module: nn.Module, spec: PolicySpec) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    borrowed = next((part for part in module.modules() if isinstance(part, BorrowedSaliency)), None)
    inputs, batch = blank_inputs(spec, 3), torch.export.ShapesCollection()  # a batch of 1 would be frozen in
    for tensor in inputs:
        batch[tensor] = {0: torch.export.Dim("batch")}
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            inputs,
            input_names=["observation", *Carried._fields][: len(inputs)],
            output_names=["values", *["attention"] * spec.attention, *["next_state"] * bool(spec.state_size)],
            dynamic_shapes=batch.dynamic_shapes(module, inputs),
            opset_version=model_opset(borrowed.model) if borrowed else OPSET,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    if borrowed:
        borrowed.splice(model)
    graph = model.graph
    _pack(graph)
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # the exporter records source paths here
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.model_dump_json()})
    return model


def _pack(graph: onnx.GraphProto) -> None:
    """Store in 16 bits the large weights that lose nothing by it. ONNX Runtime widens them as it loads."""
    for tensor in graph.initializer:
        name, weights = tensor.name, onnx.numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size >= LARGE and (weights == weights.astype(np.float16)).all():
            tensor.CopyFrom(onnx.numpy_helper.from_array(weights.astype(np.float16), f"{name}/half"))
            graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))


def _compare(module: nn.Module, model: OnnxModel, samples: Tensor) -> float:
    """A recurrent network is also given varied rewards, and the state that its first look at the samples leaves."""
    worst, inputs = 0.0, [samples, *blank_inputs(model.spec, len(samples))[1:]]
    if model.spec.state_size:
        inputs[1:] = module(*inputs)[2].detach(), torch.linspace(-2, 2, len(samples))
    for count in (1, 3, 8, len(samples)):
        batch, *carried = (tensor[:count].numpy() for tensor in inputs)
        with torch.no_grad():
            expected = module(*(tensor[:count] for tensor in inputs))
        outputs = model.run(batch, model.spec.attention, Carried(*carried) if carried else None)
        for name, tensor, got in zip(("values", "maps", "states"), expected, outputs, strict=False):
            if tensor is None:
                continue
            want = tensor.numpy()
            difference = float(np.abs(want - got).max())
            if not difference <= TOLERANCE * max(1, np.abs(want).max()):
                raise ExportError(
                    f"The exported {name} differ from PyTorch's by {difference:.2g} on a batch of {len(batch)}, so no "
                    "file was written. The network may be random, or use an operator that exports wrongly."
                )
            worst = max(worst, difference)
    return worst
