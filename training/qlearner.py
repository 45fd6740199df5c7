"""The replay Q-learner."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from attnpolicy.local import LocalPolicy
from attnpolicy.policy import Policy
from attnpolicy.rollout import Step
from attnpolicy.spec import PolicySpec

from .actor import Explorer, TorchModel
from .augment import augment, jitter
from .devices import captured
from .foresight import Foresight
from .learner import Learner
from .losses import action_gap, pick, q_loss, q_target, spr_loss
from .networks import QNetwork
from .renewal import awaken, dormant_shares, reset
from .replay import Replay, Transitions
from .settings import QRecipe

AWAKENING_STACKS = 256  # dormancy is judged on this many


class Batch(NamedTuple):
    """All that one update needs."""

    start: Tensor
    view: Tensor
    action: Tensor
    weight: Tensor
    target: Tensor  # [B, views, atoms]: for the attended view and, under the cross-view loss, for the raw one


class QLearner(Learner):
    """Learns `online` from replay. `average` trails it, and gives the targets."""

    recipe: QRecipe
    online: QNetwork
    replay: Replay

    def __init__(self, recipe: QRecipe, actions: int, device: torch.device) -> None:
        self.replay = Replay(recipe, device)
        self.online = QNetwork(recipe.frames, recipe.network, actions)
        self.foresight = Foresight(self.online.encoder, recipe, actions) if recipe.spr.steps else None
        self.average, self._average_foresight = copy.deepcopy((self.online, self.foresight))
        trailing = nn.ModuleList(part for part in (self.average, self._average_foresight) if part)
        trailing.requires_grad_(False).eval()
        parts = {"online": self.online, "foresight": self.foresight, "average": self.average}
        super().__init__(recipe, {**parts, "average_foresight": self._average_foresight}, device)
        self._averages: list[Tensor] = list(trailing.parameters())
        self._learn = captured(self._round, device, self.online)
        self._explorer: Explorer | None = None

    def actor(self, spec: PolicySpec, rng: np.random.Generator, step: int) -> Policy:
        model = TorchModel(self.online, spec, self.recipe.worlds, raw_share=self.recipe.raw_share)
        self._explorer = Explorer(model, self.recipe.worlds, self.recipe.explore_hold)
        self._explorer.rng, self._explorer.epsilon = rng, self.epsilon(step)
        return LocalPolicy("learner", self._explorer)

    def epsilon(self, step: int) -> float:
        """How often to act at random."""
        return max(self.recipe.final_epsilon, 1 - step / self.recipe.explore_steps)

    def insides(self, stacks: Tensor) -> dict[str, float]:
        return {f"dormant/{name}": share for name, share in dormant_shares(self.online, stacks).items()}

    def observe(self, steps: Sequence[Step], step: int) -> None:
        """Once the replay is warm, each call makes one round of updates."""
        recipe = self.recipe
        self.replay.add(steps)
        self.readings["epsilon"].fill_(self.epsilon(step))
        if self._explorer:
            self._explorer.epsilon = self.epsilon(step)
            self._explorer.left[[s.last for s in steps]] = 0
        self.schedule(step)
        if self.replay.added < max(recipe.warm_up, (recipe.horizon + 1) * recipe.worlds):
            return
        if (final := recipe.final_importance_exponent) is not None:
            first = recipe.importance_exponent
            self.replay.importance_exponent.fill_(first + (final - first) * min(1, step / recipe.steps))
        self._learn()
        self._maintain(step)

    @torch.no_grad()
    def _maintain(self, step: int) -> None:
        recipe = self.recipe

        def due(period: int) -> bool:
            return period > 0 and step % period < recipe.worlds

        def renewing(period: int) -> bool:  # never without a whole period left in which to recover
            began = step - step % max(period, 1)
            return due(period) and began <= min(recipe.renew_share * recipe.steps, recipe.steps - period)

        redrawn: list[tuple[Tensor, Tensor]] = []
        if renewing(recipe.awaken_every):
            redrawn += awaken(self.online, self.replay.spread(AWAKENING_STACKS), recipe.awaken_threshold)
        if renewing(recipe.reset_every):
            redrawn += reset(self.online, self.foresight, recipe.reset_parts)
        for weights, where in redrawn:
            for name, moment in self.optimiser.state.get(weights, {}).items():
                moment.masked_fill_(where.all() if name == "step" else where, 0)  # a tensor has one count of steps
            if not recipe.target_period:  # an average of old weights and new would be neither
                [average] = [
                    ours for ours, theirs in zip(self._averages, self.weights, strict=True) if theirs is weights
                ]
                average.copy_(weights.where(where, average))
        if due(recipe.target_period):
            torch._foreach_copy_(self._averages, self.weights)

    def _round(self) -> None:
        """Several updates, whose inputs and targets are worked out together: one large batch is quicker."""
        drawn = self.replay.sample(self.recipe.updates * self.recipe.batch)
        parts = (part.split(self.recipe.batch) for part in self.prepare(drawn))
        self.replay.prioritise(drawn.start, torch.cat([self._update(Batch(*b)) for b in zip(*parts, strict=True)]))

    def _stacks(self, places: Tensor) -> Tensor:
        return jitter(self.replay.stacks(places), self.recipe.augment)

    @torch.no_grad()
    def prepare(self, drawn: Transitions) -> Batch:
        recipe, head, stacks = self.recipe, self.average.head, self._stacks(drawn.start)
        view, after, reward = self.online.view(stacks), self.online.view(self._stacks(drawn.end)), drawn.reward
        if recipe.gap_increase:
            values = head.values(self.average.outputs(self.average.grid(view)))
            reward = reward - recipe.gap_increase * action_gap(values, drawn.action)

        def target(attended: bool) -> Tensor:
            def outputs(network: QNetwork) -> Tensor:
                return network.outputs(network.grid(after) if attended else network.encoder.grid(after, None))

            later = outputs(self.average)
            chooser = head.values(outputs(self.online) if recipe.double else later)
            return q_target(chooser, later, reward, drawn.discount, head.support)

        targets = [target(attended=False), target(attended=True)] if recipe.cross_view else [target(attended=True)]
        if recipe.augment.noise or recipe.augment.tone:  # which the targets never see
            view = self.online.view(augment(stacks, recipe.augment))
        return Batch(drawn.start, view, drawn.action, drawn.weight, torch.stack(targets, dim=1))

    def q_losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor]:
        """Return the losses of Q-learning by name, and each step's error."""
        recipe, online = self.recipe, self.online
        attention = online.attend(batch.view)
        taken = pick(online.outputs(online.encoder.grid(batch.view, attention)), batch.action)
        loss, errors = q_loss(taken, batch.target[:, 0])
        losses, value = {"attended": (loss * batch.weight).mean()}, online.head.values(taken)
        if recipe.cross_view:
            raw = pick(online.outputs(online.encoder.grid(batch.view, None)), batch.action)
            losses["raw"] = (q_loss(raw, batch.target[:, 1])[0] * batch.weight).mean()
            losses["agreement"] = ((online.head.values(raw) - value).square() * batch.weight).mean() / 2
        self.note(loss=losses["attended"], value=value.mean())
        return losses | self.area_loss(attention), errors

    def learn_ahead(self, batch: Batch, stages: Sequence[int]) -> None:
        """Add the SPR loss's gradient to each stage's modules. Before each later stage, the optimiser steps."""
        assert self.foresight and self._average_foresight
        online, foresight, spr = self.online, self.foresight, self.recipe.spr
        count = max(1, round(spr.share * len(batch.start)))
        places, actions, valid = self.replay.future(batch.start[:count], spr.steps)
        with torch.no_grad():
            grids = self.average.grid(online.view(self._stacks(places.flatten())))
            target = self._average_foresight.project(self.average.encoder, grids).unflatten(0, places.shape)
        for number, stage in enumerate(stages):
            if number:
                self.descend()
            predicted = foresight(online.encoder, online.grid(batch.view[:count]), actions)
            loss = (spr_loss(predicted, target, valid) * batch.weight[:count]).mean()
            (spr.weight * loss).backward(inputs=foresight.moved(online, stage))
        self.note(spr_loss=loss)

    def _update(self, batch: Batch) -> Tensor:  # [B], the errors
        if self.foresight:
            self.learn_ahead(batch, (1, 2) if self.recipe.spr.two_stage else (0,))
        losses, errors = self.q_losses(batch)
        torch.autograd.backward(list(losses.values()))
        self.descend()
        if not self.recipe.target_period:
            with torch.no_grad():
                torch._foreach_lerp_(self._averages, self.weights, self.recipe.target_rate)
        return errors
