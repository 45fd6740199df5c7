"""8-bit arithmetic for the CPU, chosen only where the policy is shown to play the same."""

import logging
from base64 import b64encode
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from attnpolicy.envs import open_worlds
from attnpolicy.errors import InputError
from attnpolicy.files import replacing
from attnpolicy.local import LocalPolicy, answer, carry, load
from attnpolicy.model import Model, OnnxModel
from attnpolicy.robustness.statistics import judge
from attnpolicy.rollout import WORLDS, Watch, scores, seed_range
from attnpolicy.spec import METADATA_KEY, PRECISE_KEY, EnvSpec, Int8Check
from attnpolicy.turn import Answer, Query, Turn

LEAST_WEIGHTS = 8000  # a smaller layer gains less than its conversions cost
SAMPLES = 2048  # stacks: half set the ranges, and half measure agreement
LEAST_AGREEMENT = 0.9
LEAST_RETENTION = 0.9

Feeds = dict[str, NDArray[Any]]


class _Sampler(LocalPolicy):
    """A policy that keeps an even sample of all that it is asked."""

    def __init__(self, name: str, model: Model) -> None:
        super().__init__(name, model)
        self._rng, self._kept, self._seen = np.random.default_rng(0), list[Query](), 0

    def _answer(self, turn: Turn) -> list[Answer]:
        queries = list(turn.queries())
        for query in queries:
            self._seen += 1
            if (at := len(self._kept) if len(self._kept) < SAMPLES else self._rng.integers(self._seen)) < SAMPLES:
                self._kept[at : at + 1] = [query]
        return answer(self.model, queries)

    def halves(self) -> tuple[list[Query], list[Query]]:
        shuffled = [self._kept[at] for at in self._rng.permutation(len(self._kept))]
        return shuffled[::2], shuffled[1::2]


def _actions(policy: LocalPolicy, queries: Sequence[Query]) -> NDArray[Any]:
    return np.array([each.action for each in answer(policy.model, queries)])


def _feeds(model: Model, queries: Sequence[Query]) -> Feeds:
    stacks, states, rewards, _ = zip(*queries, strict=True)
    carried = carry(model, states, rewards)
    return {"observation": np.array(stacks)} | (carried._asdict() if carried else {})


def write_int8(source: Path, path: Path, env: EnvSpec, episodes: int, watch: Watch) -> Int8Check:
    """Write `source` with its large layers in int8, or raise if that changes its play. Plays `3 * episodes` games."""
    original, seeds = load(source), seed_range(0, episodes)
    if original.spec.int8:
        raise InputError(f"{source} is int8 already, so it stays as it is.")
    with open_worlds(env, min(WORLDS, episodes)) as worlds, replacing(path) as scratch:
        play = partial(scores, worlds=worlds, seeds=seeds, watch=watch)
        clean = play(sampler := _Sampler(original.name, original.model))
        ranges, checks = sampler.halves()
        wanted = _actions(original, checks)
        for model in _candidates(
            source, [_feeds(original.model, ranges[at : at + 32]) for at in range(0, len(ranges), 32)]
        ):
            tuned = LocalPolicy(original.name, OnnxModel(source, data=model.SerializeToString()))
            if (agreement := float(np.mean(_actions(tuned, checks) == wanted))) >= LEAST_AGREEMENT:
                break
        else:
            raise InputError(f"In int8 the policy takes the same action on only {agreement:.0%} of its frames.")
        found = judge(play(tuned), clean, play(original, epsilon=1), LEAST_RETENTION)
        if found.verdict != "pass":
            raise InputError(f"In int8 the policy is not shown to play as well. {found.reason}")
        check = Int8Check.model_validate(
            {"agreement": agreement, "retention": found.figure, "interval": found.interval, "episodes": episodes}
        )
        spec, precise = original.spec.changed(int8=check).model_dump_json(), b64encode(source.read_bytes()).decode()
        onnx.helper.set_model_props(model, {METADATA_KEY: spec, PRECISE_KEY: precise})
        scratch.write_bytes(model.SerializeToString())
    return check


def _candidates(source: Path, samples: Sequence[Feeds]) -> Iterator[onnx.ModelProto]:
    """All large layers in int8, and then fewer and fewer. The first ones go first: faint details are lost there."""
    model = onnx.load_from_string(source.read_bytes())
    sizes = {weight.name: np.prod(weight.dims) for weight in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
    large = [
        node
        for node in model.graph.node
        if node.op_type in ("Conv", "Gemm", "MatMul") and sizes.get(node.input[1], 0) >= LEAST_WEIGHTS
    ]
    if not large:
        raise InputError(f"{source} has no layer that is large enough to gain from int8.")
    for first in range(len(large)):
        made = {name for node in large[first:] for name in node.output}
        folded = [node for node in model.graph.node if node.op_type == "Relu" and node.input[0] in made]
        yield _quantised(deepcopy(model), [node.name for node in (*large[first:], *folded)], samples)


def _quantised(model: onnx.ModelProto, nodes: list[str], samples: Sequence[Feeds]) -> onnx.ModelProto:
    """Ranges are fixed here, so that an answer never depends on what shares its batch."""
    from onnxruntime import quantization  # only now: attnpolicy.model has turned ONNX Runtime's telemetry off

    batches = iter(samples)
    logging.disable(logging.WARNING)  # its advice is about other kinds of model
    try:
        with TemporaryDirectory() as folder:
            quantization.quantize_static(
                model,
                Path(folder) / "int8.onnx",
                SimpleNamespace(get_next=lambda: next(batches, None)),
                quant_format=quantization.QuantFormat.QDQ,
                nodes_to_quantize=nodes,
                per_channel=True,
                reduce_range=True,  # full weights overflow on processors without VNNI, which would then play otherwise
                activation_type=quantization.QuantType.QUInt8,
                extra_options={
                    "CalibMovingAverage": True,  # or one odd frame, such as a flash, would set the range for all
                    "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
                },
                calibration_providers=["CPUExecutionProvider"],
            )
            return onnx.load(Path(folder) / "int8.onnx")
    finally:
        logging.disable(logging.NOTSET)
