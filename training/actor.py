"""A PyTorch network as a `Model`, so that it plays through the same pipeline and loop as a policy file."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from attnpolicy.frames import Pixels
from attnpolicy.model import Carried, Outputs
from attnpolicy.spec import PolicySpec

from .devices import captured
from .networks import Network, noiseless


class TorchModel:
    """Runs the network's current weights on batches of up to `batch` stacks.

    Only the keywords in `exploring`, which go to the network, add chance.
    """

    version = "training"
    outputs: tuple[Tensor, ...]

    def __init__(self, network: Network, spec: PolicySpec, batch: int, **exploring: float) -> None:
        device = next(network.parameters()).device
        self.spec, self._network, self._exploring = spec, network, exploring
        self.inputs = blank_inputs(spec, batch, device)  # these and `outputs` are the latest call's
        self._run = captured(self._forward, device, network)

    def _forward(self) -> None:
        with torch.no_grad(), nullcontext() if self._exploring else noiseless(self._network):
            self.outputs = self._network(*self.inputs, **self._exploring)

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        count = len(observations)
        for tensor, given in zip(self.inputs, (observations, *(carried or ())), strict=True):
            tensor[:count] = torch.from_numpy(given)
        self._run()
        values, maps, state = (*self.outputs, None)[:3]
        wanted = values, maps if attention else None, state
        return Outputs._make(None if output is None else output[:count].cpu().numpy() for output in wanted)


def blank_inputs(spec: PolicySpec, batch: int, device: torch.device | None = None) -> tuple[Tensor, ...]:
    """Zeros for the stacks and, if the policy is recurrent, its state and reward."""
    stacks = torch.zeros((batch, *spec.frames.observation_shape), dtype=torch.uint8, device=device)
    carried = torch.zeros((batch, spec.state_size), device=device), torch.zeros(batch, device=device)
    return (stacks, *carried) if spec.state_size else (stacks,)


class Explorer:
    """A `Model` that sometimes plays at random, and then keeps to that action for a while (Dabney et al. 2021).

    Row i of every batch must be world i. Single random steps cancel out, so they never cross Freeway's road.
    """

    def __init__(self, model: TorchModel, worlds: int, longest: int) -> None:
        self.spec, self.version, self._model = model.spec, model.version, model
        self.epsilon = 0.0  # the share of steps that are random
        self.rng = np.random.default_rng(0)
        self.left, self._held = np.zeros((2, worlds), np.int64)  # each world's random steps to come, and their action
        self._lengths = np.arange(1, longest + 1)
        self._odds = self._lengths**-2.0 / (self._lengths**-2.0).sum()

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        outputs = self._model.run(observations, attention)
        chance = self.epsilon / (self.epsilon + (1 - self.epsilon) * (self._odds @ self._lengths))
        starts = (self.left == 0) & (self.rng.random(len(self.left)) < chance)
        self.left[starts] = self.rng.choice(self._lengths, starts.sum(), p=self._odds)
        self._held[starts] = self.rng.integers(len(self.spec.actions), size=starts.sum())
        [rows] = self.left.nonzero()
        outputs.values[rows, self._held[rows]] = np.inf
        self.left[rows] -= 1
        return outputs
