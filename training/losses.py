"""Losses and targets: tensors in, tensors out."""

import torch
from torch import Tensor


def n_step_return(
    rewards: Tensor,  # [B, n], earned on arriving at each of the next n frames
    ends: Tensor,  # [B, n] bool, where no later frame belongs to the same episode
    terminals: Tensor,  # [B, n] bool, the ends after which nothing more can be earned
    discount: float,
) -> tuple[Tensor, Tensor, Tensor]:  # each [B]
    """Return the discounted reward up to the first end, the steps it spans, and the weight of the value after."""
    counted = ends.cumsum(dim=1) - ends.long() == 0
    powers = discount ** torch.arange(rewards.shape[1], device=rewards.device)
    span = counted.sum(dim=1)
    ended_for_good = (terminals & counted).any(dim=1)
    return (rewards * powers * counted).sum(dim=1), span, discount**span * ~ended_for_good


def q_target(
    next_chooser: Tensor,  # [B, A], the online network's values for double Q-learning, else `next_target`
    next_target: Tensor,  # [B, A]
    reward: Tensor,  # [B]
    discount: Tensor,  # [B], zero after termination
) -> Tensor:  # [B]
    """Return the reward plus the discounted value of the next action that `next_chooser` prefers."""
    best = next_chooser.argmax(dim=1, keepdim=True)
    return reward + discount * next_target.gather(1, best).squeeze(1)


def action_gap(values: Tensor, action: Tensor) -> Tensor:  # [B, A], [B] -> [B]
    """Return how far each action's value lies below the best. Advantage learning takes a share of it off the target."""
    return values.amax(dim=1) - values.gather(1, action[:, None]).squeeze(1)
