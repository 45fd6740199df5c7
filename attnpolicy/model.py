"""A policy file on ONNX Runtime: arrays in, arrays out, no state."""

import os
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Floats, Pixels
from attnpolicy.spec import METADATA_KEY, PolicySpec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime is imported

import onnxruntime as ort

MAX_BATCH = 64  # larger batches run in pieces: they are no faster, and ONNX Runtime would keep their memory


class Outputs(NamedTuple):
    values: Floats  # [B, actions]
    attention: Floats | None  # [B, h, w], if asked for


class Model(Protocol):
    """A batched, stateless network."""

    spec: PolicySpec

    def run(self, observations: Pixels, attention: bool = False) -> Outputs:  # [B, stack * channels, h, w]
        """Evaluate a batch of stacks."""


class OnnxModel:
    """A policy file, checked against its own spec and warmed up."""

    def __init__(self, path: Path, threads: int = 1) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.log_severity_level = 4  # its errors also arrive as exceptions
        try:
            self._session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{path} is not an ONNX model that can be loaded; is the file complete? {error}") from None
        stored = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if stored is None:
            raise InputError(
                f"{path} is an ONNX model, but has no attnpolicy spec to say how to feed it. "
                "Use a file that `attnpolicy train` or `attnpolicy export` wrote."
            )
        self.spec = PolicySpec.from_json(stored, f"The spec in {path}")
        self._path = path
        self._warm_up()

    def _warm_up(self) -> None:
        blank = np.zeros((2, *self.spec.frames.observation_shape), np.uint8)
        try:
            values, attention = self.run(blank, self.spec.attention)
        except Exception as error:
            raise InputError(f"{self._path} does not run on the input that its spec describes: {error}") from None
        if values.shape != (2, len(self.spec.actions)) or (attention is not None and attention.ndim != 3):
            raise InputError(
                f"The outputs of {self._path} do not have the shapes that its spec describes. Export it again."
            )

    def run(self, observations: Pixels, attention: bool = False) -> Outputs:
        names = ["values", "attention"] if attention else ["values"]
        pieces = [
            self._session.run(names, {"observation": observations[at : at + MAX_BATCH]})
            for at in range(0, len(observations), MAX_BATCH)
        ]
        outputs = pieces[0] if len(pieces) == 1 else [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
        if np.isnan(outputs[0]).any():
            raise InputError("The policy's values are NaN, so it has no action. Its training may have diverged.")
        return Outputs(outputs[0], outputs[1] if attention else None)
