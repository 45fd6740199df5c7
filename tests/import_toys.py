"""Networks as other people export them, whose right answers are known."""

import numpy as np
import onnx

import attnpolicy

# Picks the brightest third of the newest of four 12 by 12 frames, as `Cue` rewards. The batch is written in as 1.
CUE = """(float[1, 4, 12, 12] obs) => (float[1, 3] q)
    <int64 last = {3}, int64[4] thirds = {1, 12, 3, 4}, int64[2] axes = {1, 3}> {
        newest = Gather <axis = 1> (obs, last)
        bands = Reshape (newest, thirds)
        q = ReduceMean <keepdims = 0> (bands, axes)
    }"""


def network(text, opset=18, functions="", **weights):
    header = f'<ir_version: 9, opset_import: ["": {opset}, "mine": 1]>'
    model = onnx.parser.parse_model(f"{header} toy {text} {functions}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return model


def save(folder, model, name="theirs.onnx"):
    (folder / name).write_bytes((network(model) if isinstance(model, str) else model).SerializeToString())
    return folder / name


def random_weights(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def values_for(path, frames):
    """A policy file's values through one episode."""
    with attnpolicy.load(path).episode() as episode:
        return np.array([episode.act(frame).values for frame in frames])
