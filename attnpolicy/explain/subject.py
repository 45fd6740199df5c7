"""Asking a policy, local or served, what it would make of a stack."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import onnx

from attnpolicy.frames import Floats, Pixels
from attnpolicy.local import LocalPolicy, probe
from attnpolicy.model import OnnxModel, precise
from attnpolicy.policy import Decision, Policy
from attnpolicy.turn import PROBED, Query, Saliency


def decide(policy: Policy, query: Query, stacks: Sequence[Pixels], kind: Saliency | None = None) -> list[Decision]:
    """The decisions if the query's episode had seen each of these stacks. Maps lie over the network's input."""
    channels, episodes = policy.spec.frames.channels, [policy.episode() for _ in stacks]
    for episode, stack in zip(episodes, stacks, strict=True):
        episode.observation, episode.state = np.roll(stack, channels, axis=0), query.state
    newest = [np.ascontiguousarray(stack[-channels:].transpose(1, 2, 0)) for stack in stacks]
    return policy.act(episodes, newest, saliency=kind, reward=query.reward, encoding="grey" if channels == 1 else "rgb")


def maps_of(policy: Policy, query: Query) -> tuple[Decision, dict[str, Floats]]:
    """The decision, and each kind of map that the policy has, over the network's input."""
    local, stack = policy.model if isinstance(policy, LocalPolicy) else None, query.observation
    [decision] = decide(policy, query, [stack], "attention" if policy.spec.attention else None)
    maps = {} if decision.saliency is None else {"attention": decision.saliency}
    probes = probe(local, query) if local else None
    for kind in PROBED:
        grid = probes.map(kind, decision.action) if probes else decide(policy, query, [stack], kind)[0].saliency
        maps[kind] = np.asarray(cv2.resize(np.asarray(grid), stack.shape[:0:-1]), np.float32)
    return decision, maps


def with_random_head(policy: Policy, rng: np.random.Generator) -> Policy | None:
    """The policy with its last layers of weights drawn anew, or None if its weights are out of reach."""
    model = precise(policy.model) if isinstance(policy, LocalPolicy) else None
    if not isinstance(model, OnnxModel):
        return None
    graph = (file := onnx.load_from_string(model.data)).graph
    weights = {w.name: w for w in graph.initializer if w.data_type == onnx.TensorProto.FLOAT}
    makers = {name: node for node in graph.node for name in node.output}
    waiting, found = ["values"], False
    while waiting:  # back from the values, as far as the first matrix on each path
        if (node := makers.pop(waiting.pop(), None)) is None:
            continue
        own = [weights[name] for name in node.input if name in weights]
        if not any(sum(side > 1 for side in weight.dims) > 1 for weight in own) and not (
            own and node.op_type == "Gemm"
        ):
            waiting += node.input
            continue
        for weight in own:
            old = onnx.numpy_helper.to_array(weight)
            weight.CopyFrom(onnx.numpy_helper.from_array(rng.normal(0, old.std(), old.shape).astype("f4"), weight.name))
        found = True
    return LocalPolicy(policy.name, OnnxModel(Path(policy.name), data=file.SerializeToString())) if found else None
