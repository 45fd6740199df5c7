"""Losses and targets: tensors in, tensors out."""

import torch
from torch import Tensor
from torch.nn import functional as F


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


def pick(outputs: Tensor, action: Tensor) -> Tensor:  # [B, A, atoms], [B] -> [B, atoms]
    return outputs.gather(1, action[:, None, None].expand(-1, 1, outputs.shape[2])).squeeze(1)


def q_target(
    next_chooser: Tensor,  # [B, A], the online network's values for double Q-learning, else the target network's
    next_target: Tensor,  # [B, A, atoms]: values if there is one atom, and otherwise logits over `support`
    reward: Tensor,  # [B]
    discount: Tensor,  # [B], zero after termination
    support: Tensor,  # [atoms], evenly spaced
) -> Tensor:  # [B, atoms]
    """Return the reward plus the discounted value, or distribution, of the action that `next_chooser` prefers."""
    best = pick(next_target, next_chooser.argmax(dim=1))
    if len(support) == 1:
        return reward[:, None] + discount[:, None] * best
    moved = (reward[:, None] + discount[:, None] * support).clamp(support[0], support[-1])
    shares = (1 - (moved[:, :, None] - support).abs() / (support[1] - support[0])).relu()  # of the two nearest atoms
    return (best.softmax(dim=1)[:, None] @ shares).squeeze(1)


def q_loss(taken: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:  # both [B, atoms] -> each [B]
    """Return the loss, which is Huber's or a KL divergence, and the error that sets a step's priority."""
    if taken.shape[1] == 1:
        return F.huber_loss(taken, target, reduction="none").squeeze(1), (taken.detach() - target).squeeze(1).abs()
    loss = F.kl_div(taken.log_softmax(dim=1), target, reduction="none").sum(dim=1)
    return loss, loss.detach().abs()


def spr_loss(predicted: Tensor, target: Tensor, valid: Tensor) -> Tensor:  # [B, K, D], [B, K, D], [B, K] -> [B]
    """Return the squared distance between unit vectors, 2 - 2 cos, averaged over the K steps."""
    return ((2 - 2 * F.cosine_similarity(predicted, target, dim=2, eps=1e-3)) * valid).mean(dim=1)


def action_gap(values: Tensor, action: Tensor) -> Tensor:  # [B, A], [B] -> [B]
    """Return how far each action's value lies below the best. Advantage learning takes a share of it off the target."""
    return values.amax(dim=1) - values.gather(1, action[:, None]).squeeze(1)


def lambda_returns(
    rewards: Tensor,  # [T, ...], earned on arriving at steps 1 to T
    values: Tensor,  # [T, ...], of those steps
    ends: Tensor,  # [T, ...] bool, where no later step belongs to the same episode
    terminals: Tensor,  # [T, ...] bool, where nothing more can be earned
    discount: float,
    decay: float,
) -> Tensor:  # [T, ...], for steps 0 to T - 1
    """Return each step's mix of n-step returns. With a decay of 1 they run to the end of the rollout."""
    carried = discount * decay * ~(ends | terminals)
    returns = rewards + (discount * ~terminals - carried) * values
    later = values[-1]
    for at in reversed(range(len(rewards))):
        later = returns[at].addcmul_(carried[at], later)
    return returns


def policy_loss(logits: Tensor, action: Tensor, advantage: Tensor) -> tuple[Tensor, Tensor]:  # [..., A], [...], [...]
    """Return the policy gradient's loss, and the entropy."""
    log_odds = logits.log_softmax(dim=-1)
    return -advantage * log_odds.gather(-1, action[..., None]).squeeze(-1), -(log_odds.exp() * log_odds).sum(dim=-1)


def pixel_change(frames: Tensor, cells: tuple[int, ...]) -> Tensor:  # uint8 [T + 1, B, C, H, W] -> [T, B, *cells]
    """Return the mean absolute change, from 0 to 1, in each 4 by 4 cell of the frames' centre."""
    top, left = ((side - 4 * count) // 2 for side, count in zip(frames.shape[-2:], cells, strict=True))
    change = torch.maximum(frames[1:], frames[:-1]).sub_(torch.minimum(frames[1:], frames[:-1]))
    centre = change[..., top : top + 4 * cells[0], left : left + 4 * cells[1]]
    return F.avg_pool2d(centre.sum(dim=2, dtype=torch.int16).float(), 4) / (255 * frames.shape[2])
