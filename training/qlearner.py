"""The replay Q-learner."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from attnpolicy.errors import InputError
from attnpolicy.rollout import Step

from .augment import augment
from .devices import captured, require_memory
from .losses import action_gap, q_target
from .networks import QNetwork
from .recipes import Recipe
from .replay import Replay, Transitions


class QLearner:
    """Learns `online` from replay. `average` trails it, gives the targets, and is the one evaluated and exported."""

    def __init__(self, recipe: Recipe, actions: int, device: torch.device) -> None:
        require_memory(device, recipe.replay * torch.Size(recipe.frames.frame_shape).numel())
        self.recipe = recipe
        self.online = QNetwork(recipe.frames, recipe.network, actions).to(device)
        self.average = copy.deepcopy(self.online).requires_grad_(False)
        self.optimiser = torch.optim.Adam(
            self.online.parameters(),
            lr=torch.tensor(recipe.learning_rate, device=device),  # a tensor, so that a captured graph sees changes
            eps=1e-5,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.replay = Replay(recipe, device)
        self.readings = {name: torch.zeros((), device=device) for name in ("loss", "value", "mask_area")}
        self._learn = captured(self._round, device)

    def epsilon(self, step: int) -> float:
        """How often to act at random."""
        return max(self.recipe.final_epsilon, 1 - step / self.recipe.explore_steps)

    def learning_rate(self, step: int) -> float:
        """Constant for half of the run, then falling linearly."""
        fallen = min(1, max(0, 2 * step / self.recipe.steps - 1))
        return self.recipe.learning_rate * (1 - fallen * (1 - self.recipe.final_rate_share))

    def observe(self, steps: Sequence[Step], step: int) -> None:
        """Store a step of every world and, once the replay is warm, make one round of updates."""
        self.replay.add(steps)
        if self.replay.added >= max(self.recipe.warm_up, (self.recipe.n_step + 1) * self.recipe.worlds):
            self.optimiser.param_groups[0]["lr"].fill_(self.learning_rate(step))
            self._learn()

    def _round(self) -> None:
        """Several updates, whose inputs and targets are worked out together: one large batch is quicker."""
        drawn = self.replay.sample(self.recipe.updates * self.recipe.batch)
        stacks = self.replay.stacks(drawn.start)
        patches = self.online.patches(stacks)
        target = self._target(drawn, patches)  # always from clean frames
        if self.recipe.augment.noise or self.recipe.augment.tone:
            patches = self.online.patches(augment(stacks, self.recipe.augment))
        parts = (part.split(self.recipe.batch) for part in (patches, drawn.action, target, drawn.weight))
        self.replay.prioritise(drawn.start, torch.cat([self._update(*batch) for batch in zip(*parts, strict=True)]))

    def _update(self, patches: Tensor, action: Tensor, target: Tensor, weight: Tensor) -> Tensor:  # [B], the errors
        values, attention = self.online.from_patches(patches)
        taken: Tensor = values.gather(1, action[:, None]).squeeze(1)
        loss = (F.huber_loss(taken, target, reduction="none") * weight).mean()
        area = loss.new_ones(()) if attention is None else attention.mean()
        self.optimiser.zero_grad()
        (loss + self.recipe.area_penalty * (area - self.recipe.area_budget).relu()).backward()
        self.optimiser.step()
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.average.parameters()), list(self.online.parameters()), self.recipe.target_rate
            )
            torch._foreach_copy_(list(self.readings.values()), [loss, taken.mean(), area])
            return taken - target

    @torch.no_grad()
    def _target(self, batch: Transitions, patches: Tensor) -> Tensor:  # [B]
        after = self.online.patches(self.replay.stacks(batch.end))
        next_values = self.average.from_patches(after)[0]
        chooser = self.online.from_patches(after)[0] if self.recipe.double else next_values
        target = q_target(chooser, next_values, batch.reward, batch.discount)
        if self.recipe.gap_increase:
            target -= self.recipe.gap_increase * action_gap(self.average.from_patches(patches)[0], batch.action)
        return target

    def tensors(self) -> dict[str, Tensor]:
        """Both networks and the optimiser's moments, under flat names."""
        parts = {"online": self.online.state_dict(), "average": self.average.state_dict()}
        parts |= {f"adam.{index}": moments for index, moments in self.optimiser.state_dict()["state"].items()}
        return {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `tensors`."""
        load_weights(self.online, "online", tensors)
        load_weights(self.average, "average", tensors)
        state = self.optimiser.state_dict()
        state["state"] = {
            i: found for i in state["param_groups"][0]["params"] if (found := _under(f"adam.{i}", tensors))
        }
        self.optimiser.load_state_dict(state)


def load_weights(network: QNetwork, part: str, tensors: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(_under(part, tensors))
    except RuntimeError:
        raise InputError("The checkpoint does not fit the network in run.json. Undo any edit to that file.") from None


def _under(part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of one part of a checkpoint."""
    return {name.removeprefix(f"{part}."): tensor for name, tensor in tensors.items() if name.startswith(f"{part}.")}
