"""The replay Q-learner. Every recipe runs on it."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attnpolicy.errors import InputError
from attnpolicy.rollout import Step

from .augment import augment, jitter
from .devices import captured, require_memory
from .foresight import Foresight
from .losses import action_gap, pick, q_loss, q_target, spr_loss
from .networks import QNetwork
from .renewal import awaken, reset
from .replay import Replay, Transitions
from .settings import Recipe

AWAKENING_STACKS = 256  # dormancy is judged on this many


class Batch(NamedTuple):
    """All that one update needs."""

    start: Tensor
    view: Tensor
    action: Tensor
    weight: Tensor
    target: Tensor  # [B, views, atoms]: for the attended view and, under the cross-view loss, for the raw one


class QLearner:
    """Learns `online` from replay. `average` trails it, and gives the targets.

    On a GPU `_round` is captured once and replayed. So it never reads a tensor's value on the host, and whatever
    changes between rounds (schedules, copies, awakening, resets) is written into the tensors that it already has.
    """

    def __init__(self, recipe: Recipe, actions: int, device: torch.device) -> None:
        require_memory(device, recipe.replay * torch.Size(recipe.frames.frame_shape).numel())
        self.recipe = recipe
        self.online = QNetwork(recipe.frames, recipe.network, actions)
        self.foresight = Foresight(self.online.encoder, recipe, actions) if recipe.spr.steps else None
        learned = nn.ModuleList(part for part in (self.online, self.foresight) if part).to(device)
        self.average, self._average_foresight = copy.deepcopy((self.online, self.foresight))
        trailing = nn.ModuleList(part for part in (self.average, self._average_foresight) if part)
        trailing.requires_grad_(False).eval()
        self._weights: list[Tensor] = list(learned.parameters())
        self._averages: list[Tensor] = list(trailing.parameters())
        self.played: QNetwork = getattr(self, recipe.played)
        self.optimiser = torch.optim.Adam(
            self._weights,
            lr=torch.tensor(recipe.learning_rate, device=device),  # a tensor, so that a captured graph sees changes
            eps=recipe.adam_epsilon,
            fused=True,
            capturable=device.type == "cuda",
        )
        self.replay = Replay(recipe, device)
        names = ["loss", "value", "mask_area", *(["spr_loss"] if self.foresight else [])]
        self.readings = {name: torch.zeros((), device=device) for name in names}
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
        recipe = self.recipe
        self.replay.add(steps)
        if self.replay.added < max(recipe.warm_up, (recipe.horizon + 1) * recipe.worlds):
            return
        self.optimiser.param_groups[0]["lr"].fill_(self.learning_rate(step))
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
                    ours for ours, theirs in zip(self._averages, self._weights, strict=True) if theirs is weights
                ]
                average.copy_(weights.where(where, average))
        if due(recipe.target_period):
            torch._foreach_copy_(self._averages, self._weights)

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
        area = loss.new_ones(()) if attention is None else attention.mean()
        if attention is not None and recipe.area_penalty:
            losses["area"] = recipe.area_penalty * (area - recipe.area_budget).relu()
        self._note(loss=losses["attended"], value=value.mean(), mask_area=area)
        return losses, errors

    def _note(self, **readings: Tensor) -> None:
        torch._foreach_copy_([self.readings[name] for name in readings], [r.detach() for r in readings.values()])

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
                self._step()
            predicted = foresight(online.encoder, online.grid(batch.view[:count]), actions)
            loss = (spr_loss(predicted, target, valid) * batch.weight[:count]).mean()
            (spr.weight * loss).backward(inputs=foresight.moved(online, stage))
        self._note(spr_loss=loss)

    def _update(self, batch: Batch) -> Tensor:  # [B], the errors
        if self.foresight:
            self.learn_ahead(batch, (1, 2) if self.recipe.spr.two_stage else (0,))
        losses, errors = self.q_losses(batch)
        torch.autograd.backward(list(losses.values()))
        self._step()
        if not self.recipe.target_period:
            with torch.no_grad():
                torch._foreach_lerp_(self._averages, self._weights, self.recipe.target_rate)
        return errors

    def _step(self) -> None:
        if self.recipe.gradient_limit:
            nn.utils.clip_grad_norm_(self._weights, self.recipe.gradient_limit, foreach=True)
        self.optimiser.step()
        self.optimiser.zero_grad()

    def _networks(self) -> dict[str, nn.Module]:
        parts = {"online": self.online, "average": self.average}
        foresights = {"foresight": self.foresight, "average_foresight": self._average_foresight}
        return {name: part for name, part in (parts | foresights).items() if part}

    def tensors(self) -> dict[str, Tensor]:
        """The networks and the optimiser's moments, under flat names."""
        parts = {name: network.state_dict() for name, network in self._networks().items()}
        parts |= {f"adam.{index}": moments for index, moments in self.optimiser.state_dict()["state"].items()}
        return {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """The inverse of `tensors`."""
        for name, network in self._networks().items():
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
