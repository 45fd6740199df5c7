"""A policy file on ONNX Runtime: arrays in, arrays out, no state."""

import hashlib
import math
from binascii import a2b_base64
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Floats, Pixels
from attnpolicy.sessions import MAX_BATCH, open_session
from attnpolicy.spec import METADATA_KEY, PRECISE_KEY, PolicySpec

IMPORT_FIRST = "Give another ONNX file or a zip to `attnpolicy import` first. Otherwise, is the file complete?"


class Carried(NamedTuple):
    """What a recurrent policy takes besides its stack."""

    state: Floats  # [B, state_size]
    reward: Floats  # [B]


class Outputs(NamedTuple):
    values: Floats  # [B, actions]
    attention: Floats | None  # [B, h, w], if asked for
    state: Floats | None = None  # [B, state_size]


class Model(Protocol):
    """A batched, stateless network."""

    spec: PolicySpec
    version: str

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        """Evaluate a batch of stacks, [B, stack * channels, h, w]. A recurrent network needs `carried`."""


def precise(model: Model) -> Model:
    """The model in full precision. Probes need it: their effects are smaller than int8's rounding."""
    return getattr(model, "original", None) or model


class OnnxModel:
    """A policy file, checked against its own spec and warmed up. `data` stands in for the file's contents."""

    def __init__(self, path: Path, threads: int = 1, device: str = "cpu", data: bytes | None = None) -> None:
        # Read once, so that the version is that of the weights even if the file is being replaced.
        self.data = path.read_bytes() if data is None else data
        self.version = hashlib.sha256(self.data).hexdigest()[:16]
        if METADATA_KEY.encode() not in self.data:
            other = f"Name its function: {path}:act" if path.suffix == ".py" else IMPORT_FIRST
            raise InputError(f"{path} has no attnpolicy spec, so it is not a policy file. {other}")
        self._session = open_session(self.data, str(path), threads, device)
        self.provider: str = self._session.get_providers()[0]
        metadata = self._session.get_modelmeta().custom_metadata_map
        self.spec = PolicySpec.from_json(metadata.get(METADATA_KEY, ""), f"The spec in {path}")
        self._warm_up(path)
        self.original: OnnxModel | None = None
        if self.spec.int8 and data is None:
            self.original = OnnxModel(path, threads, device, a2b_base64(metadata.get(PRECISE_KEY, "")))

    def _warm_up(self, path: Path) -> None:
        spec = self.spec
        blank = np.zeros((2, *spec.frames.observation_shape), np.uint8)
        carried = Carried(np.zeros((2, spec.state_size), np.float32), np.zeros(2, np.float32))
        try:
            values, attention, state = self.run(blank, spec.attention, carried if spec.state_size else None)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{path} does not run on the input that its spec describes: {error}") from None
        if (
            values.shape != (2, len(spec.actions))
            or (attention is not None and attention.ndim != 3)
            or (state is not None and state.shape != carried.state.shape)
        ):
            raise InputError(f"The outputs of {path} do not have the shapes that its spec describes. Export it again.")

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        names = ["values", "attention"] if attention else ["values"]
        feeds: dict[str, Any] = {"observation": observations}
        if carried:
            names.append("next_state")
            feeds |= carried._asdict()
        if len(observations) <= MAX_BATCH:
            outputs = self._session.run(names, feeds)
        else:
            pieces = [
                self._session.run(names, {name: feed[at : at + MAX_BATCH] for name, feed in feeds.items()})
                for at in range(0, len(observations), MAX_BATCH)
            ]
            outputs = [np.concatenate(parts) for parts in zip(*pieces, strict=True)]
        if math.isnan(outputs[0].max()):
            raise InputError("The policy's values are NaN, so it has no action. Its training may have diverged.")
        return Outputs(outputs[0], outputs[1] if attention else None, outputs[-1] if carried else None)
