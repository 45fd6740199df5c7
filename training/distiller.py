"""The learner behind `harden`: a student on perturbed frames learns to choose as its teacher does on clean ones."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Unpack
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from attnpolicy.frames import Floats, Frame, Pixels
from attnpolicy.local import LocalPolicy
from attnpolicy.policy import Decision, Episode, Policy
from attnpolicy.robustness.perturbations import Perturbation
from attnpolicy.rollout import Step
from attnpolicy.spec import PolicySpec
from attnpolicy.turn import Memory, Options

from .actor import TorchModel
from .devices import captured
from .learner import Learner
from .mixture import Mixture
from .replay import Ring
from .settings import StudentRecipe
from .student import Student

Teach = Callable[[Sequence[Episode], Sequence[Frame] | Pixels, Options], Floats]  # -> the teacher's values, [B, A]

STEADIER_BATCH = 32
HANDOVER = 0.2  # the share of a run over which the student takes over its worlds


def asking(teacher: Policy) -> Teach:
    """Keep an episode of the teacher's beside each of the student's."""
    twins: dict[Episode, Episode] = {}

    def teach(episodes: Sequence[Episode], frames: Sequence[Frame] | Pixels, options: Options) -> Floats:
        for ended in [episode for episode in twins if episode.closed]:
            twins.pop(ended).close()
        twins.update({episode: teacher.episode() for episode in episodes if episode not in twins})
        decisions = teacher.act([twins[episode] for episode in episodes], frames, **options)
        return np.array([decision.values for decision in decisions])

    return teach


class Lesson(LocalPolicy):
    """Shows the teacher each clean frame, and the student a perturbed one. The first `led` rows follow the teacher."""

    led = 0
    advantages: Floats  # this and `truths` are the latest call's
    truths: Floats

    def __init__(self, model: TorchModel, teach: Teach, mixture: Callable[[], Mixture]) -> None:
        super().__init__("student", model)
        self._teach, self._mixture = teach, mixture
        self._mixtures: WeakKeyDictionary[Memory, Mixture] = WeakKeyDictionary()

    def act(
        self, episodes: Sequence[Episode], frames: Sequence[Frame] | Pixels, **options: Unpack[Options]
    ) -> list[Decision]:
        values = self._teach(episodes, frames, options)
        advantages = values - values.max(axis=1, keepdims=True)
        # An action that the teacher rules out, by minus infinity, counts as its worst other one.
        worst = np.where(np.isfinite(advantages), advantages, 0).min(axis=1, keepdims=True)
        self.advantages = np.where(np.isfinite(advantages), advantages, np.where(worst < 0, worst, -1))
        self._mixtures.update({episode: self._mixture() for episode in episodes if not episode.decisions})
        shown = [self._mixtures[e].show(np.asarray(frame)) for e, frame in zip(episodes, frames, strict=True)]
        self.truths = np.array([each.truth for each in shown])
        decisions = super().act(episodes, [each.frame for each in shown])
        return [
            replace(d, action=int(values[row].argmax())) if row < self.led else d for row, d in enumerate(decisions)
        ]


class Distiller(Learner):
    """The replay holds frames as the steadier left them, so that each is steadied once however often it is drawn.

    On a CPU a round of updates runs on a thread of its own while the next step is played. That step uses `average`,
    which changes only between rounds, so a run does not depend on which of the two is quicker.
    """

    recipe: StudentRecipe
    online: Student

    def __init__(
        self, recipe: StudentRecipe, actions: int, device: torch.device, teach: Teach, own: Sequence[Perturbation] = ()
    ) -> None:
        self.replay = Ring(recipe, device, torch.Size(recipe.frames.frame_shape).numel() + 4 * actions)
        self.online = Student(recipe, actions)
        self.average = copy.deepcopy(self.online).requires_grad_(False).eval()
        super().__init__(recipe, {"online": self.online, "average": self.average}, device)
        self._teach, self._own = teach, own
        self._advantages = torch.zeros((self.replay.size, actions), device=device)
        self._truths = torch.zeros((self.replay.size, 7), device=device)
        self._unsteady = torch.empty_like(self.replay.frames)
        self._learn = captured(self._round, device, self.online)
        self._thread = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))
        self._round_under_way: Future[None] | None = None

    def actor(self, spec: PolicySpec, rng: np.random.Generator, step: int) -> Policy:
        model = TorchModel(self.average, spec, self.recipe.worlds)
        self._lesson = Lesson(model, self._teach, lambda: Mixture(rng.spawn(1)[0], self._own, self.recipe.own_share))
        return self._lesson

    def settle(self) -> None:
        if self._round_under_way:
            self._round_under_way.result()

    @torch.no_grad()
    def observe(self, steps: Sequence[Step], step: int) -> None:
        recipe, replay, row = self.recipe, self.replay, self.replay.row(0)
        self.settle()
        rate = 1 - (1 - recipe.average_rate) ** recipe.updates
        torch._foreach_lerp_(list(self.average.parameters()), self.weights, rate)
        replay.add(steps)
        self._advantages[row], self._truths[row] = map(torch.from_numpy, (self._lesson.advantages, self._lesson.truths))
        replay.priority[row] = 1e-12 - self._advantages[row].mean(dim=1)  # what a random action would give up
        if self.average.steadier:
            self._unsteady[row] = replay.frames[row]
            replay.frames[row] = self.average.steadier.steady(replay.frames[row])[0].round_()
        self._lesson.led = round(recipe.worlds * max(recipe.teacher_share, 1 - step / (HANDOVER * recipe.steps)))
        self.schedule(step)
        if replay.frames.is_cuda:
            self._learn()
        else:
            self._round_under_way = self._thread.submit(self._learn)

    @torch.enable_grad()
    def _round(self) -> None:
        recipe, replay, filled = self.recipe, self.replay, self.replay.priority > 0
        usual_gap = (replay.priority.sum() / filled.sum()).float()
        drawn = replay.draw(recipe.updates * recipe.batch).split(recipe.batch)
        evenly = filled / (replay.priority + 1e-300)
        any_frames = replay.draw(recipe.updates * STEADIER_BATCH, evenly).split(STEADIER_BATCH)
        for places, others in zip(drawn, any_frames, strict=True):
            losses = self._choice_losses(places, usual_gap) | self._steadier_losses(others)
            torch.autograd.backward(list(losses.values()))
            self.descend()

    def _choice_losses(self, places: Tensor, usual_gap: Tensor) -> dict[str, Tensor]:
        online, advantages = self.online, self._advantages[places]
        attention = online.attend(view := online.view(self.replay.stacks(places)))
        logits = online.outputs(online.encoder.grid(view, attention)).squeeze(2)
        loss = F.cross_entropy(logits, (advantages / (self.recipe.temperature * usual_gap)).softmax(dim=1))
        given_up = advantages.gather(1, logits.argmax(dim=1, keepdim=True)).mean() / advantages.mean().clamp(max=-1e-12)
        self.note(loss=loss, value_given_up=given_up)
        return {"choice": loss} | self.area_loss(attention)

    def _steadier_losses(self, places: Tensor) -> dict[str, Tensor]:
        if not self.online.steadier:
            return {}
        guess, truth = self.online.steadier(self._unsteady[places]), self._truths[places]
        known, truth = ~truth.isnan(), truth.nan_to_num()
        errors = F.smooth_l1_loss(guess, truth, reduction="none", beta=0.02) * known
        negative = F.binary_cross_entropy_with_logits(guess, truth, reduction="none") * known
        losses = {"movement": errors[:, :6].mean(), "negative": 0.1 * negative[:, 6].mean()}
        self.note(**{f"{name}_loss": loss for name, loss in losses.items()})
        return losses
