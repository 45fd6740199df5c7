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
from attnpolicy.model import OnnxModel
from attnpolicy.spec import METADATA_KEY, PolicySpec

from .folding import exportable
from .networks import QNetwork
from .qlearner import load_weights
from .runs import CHECKPOINT, PLAN, read_checkpoint, read_plan

TOLERANCE = 1e-4  # times the largest output, where that is above 1


class ExportError(AttnPolicyError):
    """The exported graph does not compute what the network does."""


def export_run(folder: Path, path: Path) -> float:
    """Write a run's latest checkpoint as a policy file, and return its largest difference from PyTorch."""
    if path.resolve() in ((folder / PLAN).resolve(), (folder / CHECKPOINT).resolve()):
        raise InputError(f"{path} is part of the run. Name another file, such as policy.onnx.")
    recipe = read_plan(folder).recipe
    progress, tensors = read_checkpoint(folder)
    network = QNetwork(recipe.frames, recipe.network, len(progress.spec.actions))
    load_weights(network, recipe.played, tensors)
    return export_network(network, progress.spec, tensors["samples"], path)


def export_network(network: QNetwork, spec: PolicySpec, samples: Tensor, path: Path) -> float:
    """Write a policy file, unless it disagrees with `network` on `samples`, which are real stacks."""
    with replacing(path) as scratch:
        scratch.write_bytes(_convert(exportable(network).eval(), spec).SerializeToString())
        return _compare(network.eval(), OnnxModel(scratch), samples)


def _convert(module: nn.Module, spec: PolicySpec) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (torch.zeros((3, *spec.frames.observation_shape), dtype=torch.uint8),),  # a batch of 1 would be frozen in
            input_names=["observation"],
            output_names=["values", "attention"] if spec.attention else ["values"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=18,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")  # the exporter records source paths here
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.model_dump_json()})
    return model


def _compare(module: nn.Module, model: OnnxModel, samples: Tensor) -> float:
    worst = 0.0
    for batch in (samples[:1], samples[:3], samples[:8], samples):
        with torch.no_grad():
            expected = [output.numpy() for output in module(batch) if output is not None]
        for name, want, got in zip(
            ("values", "maps"), expected, model.run(batch.numpy(), model.spec.attention), strict=False
        ):
            difference = float(np.abs(want - got).max())
            if not difference <= TOLERANCE * max(1, np.abs(want).max()):
                raise ExportError(
                    f"The exported {name} differ from PyTorch's by {difference:.2g} on a batch of {len(batch)}, so no "
                    "file was written. The network may be random, or use an operator that exports wrongly."
                )
            worst = max(worst, difference)
    return worst
