"""A PyTorch network as a `Model`, so that it plays through the same pipeline and loop as a policy file."""

import torch
from torch import Tensor

from attnpolicy.frames import Pixels
from attnpolicy.model import Carried, Outputs
from attnpolicy.spec import PolicySpec

from .devices import captured
from .networks import QNetwork


class TorchModel:
    """Runs the network's current weights on batches of up to `batch` stacks."""

    version = "training"
    _outputs: tuple[Tensor, Tensor | None]

    def __init__(self, network: QNetwork, spec: PolicySpec, batch: int) -> None:
        device = next(network.parameters()).device
        self.spec = spec
        self._network = network
        self._inputs = torch.zeros((batch, *spec.frames.observation_shape), dtype=torch.uint8, device=device)
        self._run = captured(self._forward, device)

    def _forward(self) -> None:
        with torch.no_grad():
            self._outputs = self._network(self._inputs)

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        count = len(observations)
        self._inputs[:count] = torch.from_numpy(observations)
        self._run()
        values, maps = self._outputs
        return Outputs(
            values[:count].cpu().numpy(), maps[:count].cpu().numpy() if attention and maps is not None else None
        )
