"""Replay that stores each frame once, as bytes, on the learner's device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnpolicy.rollout import Step

from .devices import require_memory
from .losses import n_step_return
from .settings import QRecipe, Recipe


class Transitions(NamedTuple):
    """Sampled steps, as places in the replay: `Replay.stacks` fetches their pixels."""

    start: Tensor
    action: Tensor
    reward: Tensor  # discounted over up to n steps
    end: Tensor
    discount: Tensor  # of the value at `end`
    weight: Tensor  # corrects for the priorities


class Ring:
    """One row for each step of all worlds. Sampling has fixed shapes and never waits for the device."""

    def __init__(self, recipe: Recipe, device: torch.device, beside: int = 0) -> None:
        """`beside` is how many more bytes its learner keeps for each step."""
        require_memory(device, recipe.replay * (torch.Size(recipe.frames.frame_shape).numel() + beside))
        self.recipe = recipe
        self.size = recipe.replay // recipe.worlds * recipe.worlds
        self.added = 0
        self.frames = torch.empty((self.size, *recipe.frames.frame_shape), dtype=torch.uint8, device=device)
        self.facts = torch.zeros((self.size, 5), device=device)
        self.age, self.action, self.reward, self.last, self.terminal = self.facts.unbind(1)
        self.priority = torch.zeros(self.size, dtype=torch.float64, device=device)  # 0 where not to be sampled
        self.top_priority = torch.ones((), dtype=torch.float64, device=device)
        self._back = torch.arange(recipe.frames.stack - 1, -1, -1, device=device)
        self._ahead = torch.arange(1, recipe.horizon + 1, device=device)

    def row(self, offset: int) -> slice:
        """The places of the next row to be written, or of one so many later."""
        start = (self.added + offset * self.recipe.worlds) % self.size
        return slice(start, start + self.recipe.worlds)

    def add(self, steps: Sequence[Step]) -> None:
        """Store one step of every world."""
        recipe, row = self.recipe, self.row(0)
        facts = np.array(
            [
                (s.index, s.action, s.reward, s.last, s.terminated or (recipe.life_loss_ends and s.life_lost))
                for s in steps
            ],
            np.float32,
        )
        if recipe.clip_rewards:
            facts[:, 2] = facts[:, 2].clip(-1, 1)
        self.facts[row] = torch.from_numpy(facts)
        self.frames[row] = torch.from_numpy(np.array([s.observation[-recipe.frames.channels :] for s in steps]))
        self.priority[self.row(recipe.frames.stack - 1)] = 0  # its stack began in the row just overwritten
        if self.added >= recipe.horizon * recipe.worlds:
            ready = self.row(-recipe.horizon)  # its later steps are now known
            self.priority[ready] = self.top_priority * (1 - self.last[ready])
        self.added += recipe.worlds

    def stacks(self, places: Tensor) -> Tensor:  # [B] -> uint8 [B, stack * channels, h, w]
        """Rebuild the stacks that the policy was given at these places."""
        age = self.age[places].long()[:, None]
        sources = (places[:, None] - torch.minimum(self._back, age) * self.recipe.worlds) % self.size
        frames = self.frames.index_select(0, sources.flatten())
        if self.recipe.frames.padding == "zeros":
            frames *= (self._back <= age).reshape(-1, 1, 1, 1)
        return frames.reshape(-1, *self.recipe.frames.observation_shape)

    def spread(self, count: int) -> Tensor:
        """Stacks from evenly spaced places. It draws no random numbers."""
        return self.stacks(torch.linspace(0, min(self.added, self.size) - 1, count, device=self.frames.device).long())

    def after(self, places: Tensor, steps: int) -> Tensor:  # [B] -> [B, steps]
        return (places[:, None] + self._ahead[:steps] * self.recipe.worlds) % self.size

    def draw(self, count: int, weights: Tensor | None = None) -> Tensor:
        """Places, in proportion to their priority times any `weights`."""
        total = (self.priority if weights is None else self.priority * weights).cumsum(0)
        draws = torch.rand(count, dtype=total.dtype, device=total.device) * total[-1]
        return torch.searchsorted(total, draws, right=True).clamp_(max=self.size - 1)


class Replay(Ring):
    """The Q-learner's: n-step transitions, drawn by their errors."""

    recipe: QRecipe

    def __init__(self, recipe: QRecipe, device: torch.device) -> None:
        super().__init__(recipe, device)
        self.importance_exponent = torch.tensor(recipe.importance_exponent, device=device)  # a graph sees it change

    def sample(self, count: int) -> Transitions:
        start = self.draw(count)
        following = self.after(start, self.recipe.n_step)
        terminals = self.terminal[following] > 0
        ends = terminals | (self.last[following] > 0)
        reward, span, discount = n_step_return(self.reward[following], ends, terminals, self.recipe.discount)
        end = (start + span * self.recipe.worlds) % self.size
        weight = self.priority[start] ** -self.importance_exponent
        return Transitions(start, self.action[start].long(), reward, end, discount, (weight / weight.mean()).float())

    def future(self, start: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:  # each [B, steps]
        """Return the places that follow, the actions that led to them, and which are still in the same game."""
        places = self.after(start, steps)
        before = (places - self.recipe.worlds) % self.size
        return places, self.action[before].long(), self.last[before].cumsum(dim=1) == 0

    def prioritise(self, places: Tensor, errors: Tensor) -> None:
        """Make steps with large errors likelier to be drawn."""
        priority = (errors.abs().double() + 1e-3) ** self.recipe.priority_exponent
        self.priority[places] = priority
        self.top_priority.copy_(torch.maximum(0.996 * self.top_priority, priority.max()))
