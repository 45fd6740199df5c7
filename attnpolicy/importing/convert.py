"""From someone else's network to a policy file that has been checked against it."""

import hashlib
import os
import shlex
from collections.abc import Iterable
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import AttributeProto, ModelProto, TensorProto, ValueInfoProto, helper
from pydantic import JsonValue

from attnpolicy.errors import InputError
from attnpolicy.files import replacing
from attnpolicy.model import OnnxModel
from attnpolicy.sessions import open_session
from attnpolicy.spec import METADATA_KEY, PolicySpec, Provenance

from . import wrapping
from .feeding import HALF_TOLERANCE, TOLERANCE, Arrays, agree, varied_stacks
from .graphs import MAX_BYTES, needed, parts, read_onnx, refuse_chance, standardise, undo_argmax
from .hints import Hints
from .sb3 import read_zip
from .wiring import Original, Wiring, find_wiring

BATCHES = (1, 3, 8)


class Origin(NamedTuple):
    """Where a network came from, for messages and for the spec."""

    name: str  # without its folder, which may be private
    command: str
    facts: dict[str, JsonValue]
    steps: int = 0


class Imported(NamedTuple):
    """What an import wrote."""

    path: Path
    spec: PolicySpec
    batched: bool  # False if the file runs its network on one row of a batch at a time
    reading: str  # how the network's ports were understood


def import_file(source: str | os.PathLike[str], output: str | os.PathLike[str], **options: object) -> Imported:
    """Write an ONNX file or a Stable-Baselines3 zip as a policy file. The options are those of `attnpolicy import`."""
    return convert_file(Path(source), Path(output), Hints.read(options))


def convert_file(source: Path, output: Path, hints: Hints) -> Imported:
    source, output = source.expanduser(), output.expanduser()
    if not source.exists() and (zipped := Path(f"{source}.zip")).is_file():
        source = zipped  # as Stable-Baselines3's own `load` does
    if not source.is_file():
        raise InputError(f"There is no file {source}. Name an ONNX file or a Stable-Baselines3 zip, not unpacked.")
    if source.stat().st_size > MAX_BYTES:
        raise InputError(f"{source} has more than {MAX_BYTES:,} bytes, which is too large for a policy file.")
    data = source.read_bytes()
    facts: dict[str, JsonValue] = {"imported_from": source.name, "sha256": hashlib.sha256(data).hexdigest()}
    command = shlex.join(["attnpolicy", "import", source.name, *_flags(hints)])
    used, steps = {source}, 0
    if data.startswith(b"PK"):
        model, hints, facts["format"], steps = read_zip(source, data, hints)
    else:
        model, weights = read_onnx(source, data)
        undo_argmax(model.graph)
        facts["format"], used = "ONNX", used | weights
    if output.exists() and any(map(output.samefile, used)):
        raise InputError(f"{output} is the model that is being imported. Name another file to write.")
    return convert(model, output, hints, Origin(source.name, command, facts, steps))


def _flags(hints: Hints) -> list[str]:
    words = []
    for name, value in hints.model_dump(exclude_defaults=True).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
            continue
        items = [f"{key}={item}" for key, item in value.items()] if isinstance(value, dict) else value
        words += [f"--{flag}", ",".join(map(str, items)) if isinstance(items, list | tuple) else str(value)]
    return words


def convert(model: ModelProto, output: Path, hints: Hints, origin: Origin, truth: Original | None = None) -> Imported:
    """Write the policy file, unless it disagrees with `truth`, which by default is the model itself."""
    model = standardise(model, origin.name)
    original = _runner(model, origin.name)
    wiring = find_wiring(model.graph, original, hints)
    network = needed(model.graph, [wiring.values, *wiring.states.values()])
    refuse_chance(network, origin.name)
    trial = Trial(model, wiring, truth or original, origin.name)
    actions, env = hints.setting(wiring.actions)

    wrapping.move_inside(network)
    policy = wrapping.as_model(wrapping.batched(network, wiring), model)
    batched = trial.keeps_rows_apart(policy) and trial.passes(policy)
    if not batched:
        policy = wrapping.as_model(wrapping.row_by_row(network, wiring), model)
        if not trial.passes(policy, strict=True):
            raise InputError(
                f"The policy file would not give the same outputs as {origin.name}, so it was not written. "
                "The network may be random, keep state of its own, or use an operator that exports wrongly."
            )
    settings = origin.facts | {"batched": batched} | hints.model_dump(mode="json", exclude_none=True)
    made = Provenance(
        command=origin.command,
        steps=origin.steps,
        device="unknown",
        attnpolicy=version("attnpolicy"),
        settings=settings,
    )
    spec = PolicySpec(
        frames=wiring.feed.frames, actions=actions, state_size=wiring.state_size, env=env, provenance=made
    )
    helper.set_model_props(policy, {METADATA_KEY: spec.model_dump_json()})
    with replacing(output) as scratch:
        scratch.write_bytes(policy.SerializeToString())
        OnnxModel(scratch)  # as `load` will
    return Imported(output, spec, batched, str(wiring))


def _runner(model: ModelProto, source: str) -> Original:
    session = open_session(model.SerializeToString(), source)
    names = [port.name for port in session.get_outputs() if port.type.startswith("tensor")]

    def run(inputs: Arrays) -> Arrays:
        try:
            return dict(zip(names, session.run(names, inputs), strict=True))
        except Exception as error:  # ONNX Runtime's errors share no base class
            shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
            raise InputError(f"{source} does not run on {shapes}: {error}") from None

    return run


def _contents(arrays: Iterable[NDArray[Any]]) -> NDArray[np.float64]:
    """Their numbers in no layout: the batch may be on any axis."""
    return np.sort(np.concatenate([array.ravel() for array in arrays]).astype(np.float64))


class Trial:
    """Varied inputs, and what the original made of each on its own. A recurrent one takes them as one episode."""

    def __init__(self, model: ModelProto, wiring: Wiring, original: Original, source: str) -> None:
        self._source = source
        half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in parts(model, TensorProto))
        self._tolerance = HALF_TOLERANCE if half or wiring.feed.port.dtype == np.float16 else TOLERANCE
        stacks = varied_stacks(wiring.feed.frames)
        rewards = np.linspace(-1, 1, len(stacks), dtype=np.float32)
        outputs, states = [], [np.zeros(wiring.state_size, np.float32)]
        for stack, reward in zip(stacks, rewards, strict=True):
            output, state = wiring.decide(original, stack, states[-1], reward)
            outputs.append(output)
            states.append(state)
        if np.isnan(outputs).any():
            raise InputError(f"{source} gives NaN for ordinary frames. Its training may have diverged.")
        self._inputs: Arrays = {"observation": stacks}
        self._outputs: Arrays = {"values": np.array(outputs)}
        if wiring.states:
            self._inputs |= {"state": np.array(states[:-1]), "reward": rewards}
            self._outputs["next_state"] = np.array(states[1:])

    def _run(self, run: Original, rows: slice) -> Arrays:
        return run({name: array[rows] for name, array in self._inputs.items()})

    def keeps_rows_apart(self, policy: ModelProto) -> bool:
        """Whether every tensor that depends on the inputs holds, for a batch, just what it holds for each row alone.

        Comparing outputs would not be enough: a maximum over the batch, say, may show in them only on rare frames.
        """
        if any(attribute.HasField("g") for attribute in parts(policy, AttributeProto)):
            return False  # what a branch does cannot be seen from outside
        names = [name for node in wrapping.moving(policy.graph) for name in node.output if name]
        opened = deepcopy(policy)
        del opened.graph.output[:]
        opened.graph.output.extend(ValueInfoProto(name=name) for name in names)
        try:
            run = _runner(opened, self._source)
            together, alone = self._run(run, np.s_[:3]), [self._run(run, np.s_[at : at + 1]) for at in range(3)]
        except InputError:
            return False
        return together.keys() == set(names) and all(
            agree(_contents(row[name] for row in alone), _contents([together[name]]), self._tolerance) for name in names
        )

    def passes(self, policy: ModelProto, strict: bool = False) -> bool:
        """Whether a policy gives the original's outputs in batches of several sizes."""
        try:
            run = _runner(policy, self._source)
            results = {rows: self._run(run, np.s_[-rows:]) for rows in BATCHES}
        except InputError:
            if strict:
                raise
            return False
        return all(
            agree(want[-rows:], got[name], self._tolerance)
            for rows, got in results.items()
            for name, want in self._outputs.items()
        )
