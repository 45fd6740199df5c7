"""How far a map can be trusted: does the decision go when its brightest pixels go, and come back with them?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from attnpolicy.frames import Floats, Pixels
from attnpolicy.policy import Policy
from attnpolicy.robustness.statistics import Verdict, judge_clean, worst
from attnpolicy.saliency import blurred
from attnpolicy.spec import Settings
from attnpolicy.turn import Query

from .subject import decide, maps_of, with_random_head

SHARES = (
    0,
    0.01,
    0.02,
    0.04,
    0.08,
    0.16,
    0.32,
    0.64,
    1,
)  # of the pixels; doubling, because what matters is often small
FILLS = ("blur", "flat")
BASELINES = ("random", "edges")
FILL_SIGMA = 1 / 8  # of the input's longer side


class Moment(NamedTuple):
    query: Query
    maps: dict[str, Floats]  # over the network's input, at its size


class Curves(Settings):
    """For each fill, the mean likeness to the true decision at each of `SHARES`."""

    curves: dict[str, tuple[float, ...]]
    area: dict[str, float]  # the mean of each curve's inner points
    verdict: Verdict | None  # against both baselines, with both fills


class MapScores(Settings):
    kind: str
    verdict: Verdict | None  # None for a baseline
    deletion: Curves  # lower is better
    insertion: Curves  # higher is better
    random_head: float | None  # the correlation with the same map from a random head
    kept: float  # the map's mean


def _baselines(stack: Pixels, rng: np.random.Generator) -> dict[str, NDArray[Any]]:
    """Maps that know nothing of the policy. The random one is smooth, since scattered holes would harm any network."""
    spots = rng.random([-(-side // 4) for side in stack.shape[1:]])
    edges = np.sum([np.hypot(*cv2.spatialGradient(plane), dtype=np.float32) for plane in stack], axis=0)
    return {"random": cv2.resize(spots, stack.shape[:0:-1]), "edges": edges / (np.max(edges) or 1)}


def _fills(stack: Pixels) -> Pixels:  # [fills, planes, h, w]
    flat = np.broadcast_to(np.median(stack, axis=(1, 2), keepdims=True), stack.shape)
    return np.array([blurred(stack.astype(np.float32), FILL_SIGMA * max(stack.shape[1:])), flat]).round().astype("u1")


def likeness(first: NDArray[Any], second: NDArray[Any]) -> NDArray[Any]:
    """Correlation along the last axis. Something flat is like nothing, except something else that is flat."""
    first, second = (x - x.mean(axis=-1, keepdims=True) for x in (first.astype(float), second.astype(float)))
    one, two = np.linalg.norm(first, axis=-1), np.linalg.norm(second, axis=-1)
    products = (first * second).sum(axis=-1)
    return np.asarray(np.where(one * two > 0, products / np.maximum(one * two, 1e-300), one == two))


def _curves(policy: Policy, query: Query, saliency: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    """[deletion and insertion, fills, shares]"""
    stack, fills = query.observation, _fills(query.observation)[:, None]
    ranks = np.lexsort((rng.random(saliency.size), -saliency.ravel())).argsort().reshape(saliency.shape)
    top = ranks < saliency.size * np.reshape(SHARES, (-1, 1, 1, 1))
    stacks = np.array([np.where(top, fills, stack), np.where(top, stack, fills)])
    values = np.array([decision.values for decision in decide(policy, query, list(stacks.reshape(-1, *stack.shape)))])
    values = np.nan_to_num(values[:, np.isfinite(values[0])])
    return likeness(values, values[0]).reshape(stacks.shape[:3])


def score(policy: Policy, moments: Sequence[Moment], seed: int = 0) -> list[MapScores]:
    """Score every kind of map in the moments, and then the baselines."""
    rng = np.random.default_rng(seed)
    maps = [moment.maps | _baselines(moment.query.observation, rng) for moment in moments]
    curves = {  # [moments, deletion and insertion, fills, shares]
        kind: np.array([_curves(policy, m.query, own[kind], rng) for m, own in zip(moments, maps, strict=True)])
        for kind in maps[0]
    }
    areas = {kind: curve[..., 1:-1].mean(axis=-1) for kind, curve in curves.items()}
    scrambled = with_random_head(policy, rng)
    others = [maps_of(scrambled, moment.query)[1] for moment in moments] if scrambled else [{}]

    def summary(kind: str, test: int) -> Curves:
        sign = 1 if test else -1
        verdicts = (
            judge_clean(sign * areas[kind][:, test, fill], sign * areas[baseline][:, test, fill]).verdict
            for baseline in BASELINES
            for fill in range(len(FILLS))
        )
        return Curves(
            curves=dict(zip(FILLS, curves[kind][:, test].mean(axis=0).round(4).tolist(), strict=True)),
            area=dict(zip(FILLS, areas[kind][:, test].mean(axis=0).round(4).tolist(), strict=True)),
            verdict=None if kind in BASELINES else worst(verdicts),
        )

    results = []
    for kind in maps[0]:
        deletion, insertion, same = summary(kind, 0), summary(kind, 1), None
        own = np.array([each[kind].ravel() for each in maps])
        if kind in others[0]:
            same = round(float(likeness(own, np.array([each[kind].ravel() for each in others])).mean()), 4)
        verdict = worst([deletion.verdict, insertion.verdict]) if deletion.verdict and insertion.verdict else None
        kept = round(float(own.mean()), 4)
        results.append(
            MapScores(kind=kind, verdict=verdict, deletion=deletion, insertion=insertion, random_head=same, kept=kept)
        )
    return results
