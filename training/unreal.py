"""The second learner: actor-critic on short rollouts in lock-step, with UNREAL's three tasks on a small replay."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.local import LocalPolicy
from attnpolicy.policy import Policy
from attnpolicy.rollout import Step
from attnpolicy.spec import PolicySpec

from .actor import TorchModel
from .actor_critic import PREDICTION_FRAMES, ActorCritic, PixelControl, reward_predictor
from .devices import captured
from .foveation import Foveation
from .learner import Learner
from .losses import lambda_returns, pixel_change, policy_loss
from .replay import Ring
from .settings import UnrealRecipe

SCALE_RATE = 0.01  # how fast the critic's units follow the returns


class Scale(nn.Module):
    """Pop-Art (van Hasselt et al. 2016): the critic learns returns less their mean and over their spread."""

    moments: Tensor
    updates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("moments", torch.zeros(2))
        self.register_buffer("updates", torch.zeros(()))

    @torch.no_grad()
    def follow(self, returns: Tensor, critic: nn.Linear) -> None:
        """Change the units, and the critic with them, so that its values stay as they are."""
        old_mean, old_spread = self()
        rate = self.updates.add_(1).reciprocal().clamp(min=SCALE_RATE)
        self.moments.lerp_(torch.stack([returns.mean(), returns.square().mean()]), rate)
        mean, spread = self()
        critic.weight.mul_(old_spread / spread)
        critic.bias.mul_(old_spread).add_(old_mean - mean).div_(spread)

    def forward(self) -> tuple[Tensor, Tensor]:
        mean, square = self.moments
        return mean.clone(), (square - mean**2).clamp(min=1).sqrt()  # small returns are left as they are


class Sequences(NamedTuple):
    """Runs of T + 1 steps, as [T + 1, B, ...]. A run may go on into the next game."""

    places: Tensor
    stacks: Tensor
    outputs: Tensor  # the LSTM's

    def columns(self, chosen: slice) -> "Sequences":
        return Sequences._make(part[:, chosen] for part in self)


class UnrealLearner(Learner):
    recipe: UnrealRecipe
    online: ActorCritic

    def __init__(self, recipe: UnrealRecipe, actions: int, device: torch.device) -> None:
        self.replay = Ring(recipe, device, 2 * recipe.frames.height * recipe.frames.width + 8 * recipe.network.memory)
        self.online, self.scale = ActorCritic(recipe.frames, recipe.network, actions), Scale()
        self.pixels = PixelControl(self.online) if recipe.pixel_control else None
        self.predictor = reward_predictor(self.online) if recipe.reward_prediction else None
        parts = {"online": self.online, "scale": self.scale, "pixels": self.pixels, "predictor": self.predictor}
        super().__init__(recipe, parts, device)
        self.states = torch.zeros((self.replay.size, self.online.state_size), device=device)  # before each step
        self._maps: Tensor | None = None  # a front-end that learns nothing need not look at a frame twice
        if isinstance(self.online.front_end, Foveation):
            self._maps = torch.empty(
                (self.replay.size, 1, *self.online.front_end.size), dtype=torch.half, device=device
            )
        self._latest = torch.zeros(recipe.worlds, dtype=torch.long, device=device)  # where the newest rollout begins
        self._learn = captured(self._update, device, self.online)

    def actor(self, spec: PolicySpec, rng: np.random.Generator, step: int) -> Policy:
        self._model = TorchModel(self.online, spec, self.recipe.worlds, sample=True)
        return LocalPolicy("learner", self._model)

    def observe(self, steps: Sequence[Step], step: int) -> None:
        """A rollout's last step is also the first of the next."""
        recipe, replay = self.recipe, self.replay
        if self.online.memory:
            self.states[replay.row(0)] = self._model.inputs[1]
        if self._maps is not None:
            self._maps[replay.row(0), 0] = self._model.outputs[1]
        replay.add(steps)
        rows = replay.added // recipe.worlds - 1
        if rows and rows % recipe.rollout == 0:
            first = replay.row(-recipe.rollout - 1)
            torch.arange(first.start, first.stop, out=self._latest)
            self.schedule(step)
            self._learn()

    def _update(self) -> None:
        losses, returns = self.losses()
        torch.autograd.backward(list(losses.values()))
        self.descend()
        self.scale.follow(returns, self.online.critic)

    def losses(self) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses by name, and the returns. New and replayed rollouts pass through the network together."""
        recipe, replay, online = self.recipe, self.replay, self.online
        replaying = bool(recipe.pixel_control or recipe.value_replay)
        starts = torch.cat([self._latest, replay.draw(recipe.worlds)]) if replaying else self._latest
        places = torch.cat([starts[None], replay.after(starts, recipe.rollout).T])
        stacks, attention, grid = self._look(places.flatten())
        features = online.encoder(grid).unflatten(0, places.shape)
        outputs = online.unroll(features, self.states[places], replay.reward[places], replay.age[places] == 0)
        runs = Sequences(places, stacks.unflatten(0, places.shape), outputs)
        newest, replayed = runs.columns(slice(recipe.worlds)), runs.columns(slice(recipe.worlds, None))

        error, returns = self._value_error(newest)
        action = replay.action[newest.places[:-1]].long()
        gradient, entropy = policy_loss(online.actor(newest.outputs[:-1]), action, error.detach())
        losses = {
            "policy": self._mean(gradient - recipe.entropy_bonus * entropy, newest),
            "critic": recipe.value_weight * self._mean(error.square(), newest),
        }
        if recipe.value_replay:
            losses["value_replay"] = recipe.value_replay * self._mean(self._value_error(replayed)[0].square(), replayed)
        if self.pixels:
            losses["pixel_control"] = recipe.pixel_control * self._mean(
                self._pixel_loss(self.pixels, replayed), replayed
            )
        if self.predictor:
            losses["reward_prediction"] = recipe.reward_prediction * self._prediction_loss(self.predictor)
        self.note(loss=torch.stack(list(losses.values())).sum(), value=returns.mean(), entropy=entropy.mean())
        self.note(**{f"{name}_loss": loss for name, loss in losses.items()})
        return losses | self.area_loss(attention), returns

    def _look(self, places: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Return the stacks at some places, their maps and their encodings."""
        view = self.online.view(stacks := self.replay.stacks(places))
        if self._maps is None:
            attention = self.online.attend(view)
            return stacks, attention, self.online.encoder.grid(view, attention)
        attention = self._maps.index_select(0, places).float()
        return stacks, attention, self.online.encoder.grid(view.mul_(attention), None)

    def _mean(self, losses: Tensor, runs: Sequences) -> Tensor:
        """A game's last frame has no action, and nothing to learn."""
        return (losses * (1 - self.replay.last[runs.places[:-1]])).mean()

    def _value_error(self, runs: Sequences) -> tuple[Tensor, Tensor]:  # each [T, B]
        """Return the returns less the critic's values, in the critic's units, and the returns."""
        replay, later, (mean, spread) = self.replay, runs.places[1:], self.scale()
        values = mean + spread * self.online.critic(runs.outputs).squeeze(2)
        ends, terminals = replay.last[later] > 0, replay.terminal[later] > 0
        returns = lambda_returns(
            replay.reward[later], values[1:].detach(), ends, terminals, self.recipe.discount, self.recipe.trace_decay
        )
        return (returns - values[:-1]) / spread, returns

    def _pixel_loss(self, head: PixelControl, runs: Sequences) -> Tensor:  # [T, B]
        """n-step Q-learning in every cell, whose reward is how much its pixels change."""
        replay, later = self.replay, runs.places[1:]
        values: Tensor = head(runs.outputs.flatten(0, 1)).unflatten(0, runs.places.shape)  # [T + 1, B, actions, *cells]
        change = pixel_change(runs.stacks[:, :, -self.recipe.frames.channels :], head.cells)
        ends, terminals = (flags[later][..., None, None] > 0 for flags in (replay.last, replay.terminal))
        returns = lambda_returns(change, values[1:].detach().amax(2), ends, terminals, self.recipe.pixel_discount, 1)
        action = replay.action[runs.places[:-1]].long()[..., None, None, None].expand(-1, -1, 1, *head.cells)
        return (values[:-1].gather(2, action).squeeze(2) - returns).square().sum(dim=(2, 3)) / 2

    def _prediction_loss(self, predictor: nn.Module) -> Tensor:
        """Guess from the frames before a reward if it is below, at or above the median. Each case is drawn as often."""
        replay, online, worlds = self.replay, self.online, self.recipe.worlds
        ahead = PREDICTION_FRAMES * worlds
        usable = (replay.age.roll(-ahead) >= PREDICTION_FRAMES) * (replay.priority > 0).double()
        reward = replay.reward.roll(-ahead)
        signs = (reward - reward.where(usable > 0, torch.nan).nanmedian().nan_to_num()).round(
            decimals=4
        ).sign().long() + 1
        first = replay.draw(worlds, usable / usable.new_zeros(3).index_add_(0, signs, usable).clamp(min=1)[signs])
        first = first * (usable[first] > 0)  # where every game is too short, any frame that was written will do
        places = torch.cat([first[:, None], replay.after(first, PREDICTION_FRAMES - 1)], dim=1)
        seen = online.encoder.flat(self._look(places.flatten())[2])
        losses = F.cross_entropy(predictor(seen.reshape(worlds, -1)), signs[first], reduction="none")
        return (losses * usable[first].float()).mean()
