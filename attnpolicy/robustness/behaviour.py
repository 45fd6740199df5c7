"""What a perturbation does to single decisions: to the action, to the value, and to where the policy looks."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from attnpolicy.frames import Floats, Pixels, prepare, push
from attnpolicy.functions import FunctionPolicy
from attnpolicy.policy import Decision, Policy
from attnpolicy.rollout import Step
from attnpolicy.turn import MAX_REWARD, Saliency

BLANK = 1e-12  # a map with less weight than this looks nowhere
DENSE = 128  # a game's first steps are all compared with their clean frames
STRIDE = 23  # and after those, one in this many: a prime, to keep out of step with flicker and the like


def saliency_of(policy: Policy) -> Saliency | None:
    return "attention" if policy.spec.attention else None


def is_function(policy: Policy) -> bool:
    """A function has no values, and takes whole frames."""
    return isinstance(policy, FunctionPolicy)


def remembers(policy: Policy) -> bool:
    """Whether a decision may depend on more than the stack."""
    return bool(policy.spec.state_size) or is_function(policy)


def drift(before: Floats, after: Floats) -> float:
    """The share of the map's weight that is somewhere else: the total variation distance."""
    first, second = float(before.sum()), float(after.sum())
    if min(first, second) < BLANK:
        return float(max(first, second) >= BLANK)
    return min(1.0, float(np.abs(before * (second / first) - after).sum()) / second / 2)


class Tally(NamedTuple):
    """Sums over compared decisions."""

    decisions: float = 0
    differed: float = 0
    given_up: float = 0
    moved: float = 0

    def plus(self, other: "Tally", weight: float = 1) -> "Tally":
        return Tally(*[mine + weight * theirs for mine, theirs in zip(self, other, strict=True)])


def contrast(clean: Decision, perturbed: Decision, action: int) -> Tally:
    """Compare the action that was carried out with the one for the clean frame, by the clean frame's values."""
    differs = action != clean.action
    given_up = float(clean.values[clean.action]) - float(clean.values[action]) if differs else 0
    given_up = min(MAX_REWARD, given_up)  # a masked action's logit is infinite
    if clean.saliency is None or perturbed.saliency is None:
        return Tally(1, differs, given_up)
    return Tally(1, differs, given_up, drift(clean.saliency, perturbed.saliency))


def figures(policy: Policy, tallies: Iterable[Tally]) -> dict[str, float]:
    """The report's means for each decision, leaving out those that this policy cannot give."""
    total = Tally(*map(sum, zip(*tallies, strict=True)))
    sums = {"disagreement": total.differed}
    if not is_function(policy):
        sums["value_given_up"] = total.given_up
    if policy.spec.attention:
        sums["attention_drift"] = total.moved
    return {name: value / total.decisions for name, value in sums.items() if total.decisions}


class Twin:
    """The same policy, shown the clean frames of a perturbed game. Its actions go nowhere."""

    def __init__(self, policy: Policy, seed: int) -> None:
        self.episode, self.tally = policy.episode(), Tally()
        self._spec, self._seed = policy.spec, seed
        self._remembers = remembers(policy)
        self._unseen: deque[Pixels] = deque(maxlen=policy.spec.frames.stack - 1)

    def weight(self, index: int) -> int:
        """How many steps this one stands for. A policy that remembers must see every frame."""
        if index < DENSE or self._remembers:
            return 1
        return 0 if (index + self._seed) % STRIDE else STRIDE

    def skip(self, frame: Pixels) -> None:
        self._unseen.append(frame)

    def catch_up(self) -> None:
        while self._unseen:
            prepared = prepare(self._spec.frames, self._unseen.popleft())
            self.episode.observation = push(self._spec.frames, self.episode.observation, prepared)


def shadow(policy: Policy, pairs: Sequence[tuple[Twin, Step]]) -> None:
    """Show each twin its game's step, and tally those that are due in one batch."""
    due = []
    for twin, step in pairs:
        if twin.weight(step.index):
            twin.catch_up()
            due.append((twin, step))
        else:
            twin.skip(step.clean)
    if due:
        episodes, frames, rewards = zip(*((twin.episode, step.clean, step.reward) for twin, step in due), strict=True)
        decisions = policy.act(episodes, frames, saliency=saliency_of(policy), reward=rewards)
        for (twin, step), clean in zip(due, decisions, strict=True):
            twin.tally = twin.tally.plus(contrast(clean, step.decision, step.action), twin.weight(step.index))
