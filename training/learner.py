"""What all learners share: their optimiser, its schedule, and what a checkpoint holds."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from attnpolicy.errors import InputError
from attnpolicy.policy import Policy
from attnpolicy.rollout import Step
from attnpolicy.spec import PolicySpec

from .networks import Network
from .replay import Ring
from .settings import Recipe


class Learner(ABC):
    """Learns `online` from a step of every world at a time.

    On a GPU its update is captured once and replayed. So that never reads a tensor's value on the host, and whatever
    changes between updates, such as a schedule, is written into the tensors that it already has.
    """

    online: Network
    replay: Ring

    def __init__(self, recipe: Recipe, parts: dict[str, nn.Module | None], device: torch.device) -> None:
        """`parts` are stored under their names, and those of their weights that take gradients are learned."""
        self.recipe = recipe
        self.parts = {name: part.to(device) for name, part in parts.items() if part is not None}
        self.weights: list[Tensor] = [w for part in self.parts.values() for w in part.parameters() if w.requires_grad]
        self.optimiser = torch.optim.Adam(
            self.weights,
            lr=torch.tensor(recipe.learning_rate, device=device),
            eps=recipe.adam_epsilon,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.readings: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))  # for the log

    @property
    def played(self) -> Network:
        network = self.parts[self.recipe.played]
        assert isinstance(network, Network)
        return network

    @abstractmethod
    def actor(self, spec: PolicySpec, rng: np.random.Generator, step: int) -> Policy:
        """What plays the training games, from `step` on. Row i of each of its batches is world i."""

    @abstractmethod
    def observe(self, steps: Sequence[Step], step: int) -> None:
        """Store a step of every world, and learn if it is time to."""

    def settle(self) -> None:  # noqa: B027 (only some learn in the background)
        """Wait for any update that is under way."""

    def insides(self, stacks: Tensor) -> dict[str, float]:
        """Figures for the log that take a pass of their own."""
        return {}

    def schedule(self, step: int) -> None:
        """The learning rate is constant for half of the run, and then falls linearly."""
        fallen = min(1, max(0, 2 * step / self.recipe.steps - 1))
        rate = self.optimiser.param_groups[0]["lr"]
        rate.fill_(self.recipe.learning_rate * (1 - fallen * (1 - self.recipe.final_rate_share)))
        self.note(learning_rate=rate)

    def note(self, **readings: Tensor) -> None:
        torch._foreach_copy_([self.readings[name] for name in readings], [r.detach() for r in readings.values()])

    def area_loss(self, attention: Tensor | None) -> dict[str, Tensor]:
        """The penalty, if there is one, on a map that keeps more than its budget."""
        if attention is None:
            return {}
        self.note(mask_area=(area := attention.mean()))
        if not (self.recipe.area_penalty and area.requires_grad):
            return {}
        return {"area": self.recipe.area_penalty * (area - self.recipe.area_budget).relu()}

    def descend(self) -> None:
        """Take the optimiser's step on the gradients so far."""
        if self.recipe.gradient_limit:
            nn.utils.clip_grad_norm_(self.weights, self.recipe.gradient_limit, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The networks and the optimiser's moments, under flat names."""
        parts = {name: network.state_dict() for name, network in self.parts.items()}
        parts |= {f"adam.{index}": moments for index, moments in self.optimiser.state_dict()["state"].items()}
        return {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `tensors`."""
        for name, network in self.parts.items():
            load_weights(network, name, tensors)
        state = self.optimiser.state_dict()
        state["state"] = {
            i: found for i in state["param_groups"][0]["params"] if (found := _under(f"adam.{i}", tensors))
        }
        self.optimiser.load_state_dict(state)


def load_weights(network: nn.Module, part: str, tensors: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(_under(part, tensors))
    except RuntimeError:
        raise InputError("The checkpoint does not fit the network in run.json. Undo any edit to that file.") from None


def _under(part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of one part of a checkpoint."""
    return {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items() if name.startswith(f"{part}.")}
