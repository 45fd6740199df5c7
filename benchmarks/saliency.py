"""Perturbation maps: our speed and agreement against one probe at a time, and what they cost other clients."""

import argparse
import itertools
import subprocess
import sys
import time
from tempfile import NamedTemporaryFile

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

import attnpolicy
from attnpolicy.commands import served
from attnpolicy.envs import choose, open_worlds
from attnpolicy.rollout import Game, rollout
from attnpolicy.saliency import sarfa

GREEDY = """
import sys, numpy, attnpolicy
episode, frames = attnpolicy.connect(sys.argv[1]).episode(), numpy.load(sys.argv[2])
for count in range(10**9):
    episode.act(frames[count % len(frames)], saliency="sarfa")
    print(flush=True)
"""


def one_at_a_time(policy, stack):
    """The method as published, on the same grid: make a mask, blur, run, for each probe. Returns both kinds of map."""
    rows, columns = (-(-side // 5) for side in stack.shape[1:])
    values, after = policy.model.run(stack[None]).values[0].astype(float), []
    for row, column in itertools.product(range(rows), range(columns)):
        mask = np.zeros(stack.shape[1:])
        mask[int((row + 0.5) * len(mask) / rows), int((column + 0.5) * mask.shape[1] / columns)] = 1
        mask = gaussian_filter(mask, 5, mode="constant")
        mask /= mask.max()
        probe = stack * (1 - mask) + gaussian_filter(stack.astype(float), (0, 3, 3)) * mask
        after.append(policy.model.run(probe.round().astype(np.uint8)[None]).values[0])
    after = np.reshape(after, (rows, columns, -1))
    return {"perturbation": np.square(after - values).sum(axis=2) / 2, "sarfa": sarfa(values, after, values.argmax())}


def timed(work, *arguments, **keywords):
    began = time.perf_counter()
    return work(*arguments, **keywords), time.perf_counter() - began


def against_the_plain_method(name, frames):
    print(
        "| Threads | One at a time, ms | Ours, ms | Ratio | Correlation: perturbation | sarfa |\n" + "| --- " * 6 + "|"
    )
    for threads in (1, 2):
        policy, rows = attnpolicy.load(name, threads=threads), []
        episodes = {kind: policy.episode() for kind in ("perturbation", "sarfa")}
        for count, frame in enumerate(frames):
            if count % 12 < 11:
                policy.act(list(episodes.values()), [frame] * 2)
                continue
            ours = {kind: timed(episode.act, frame, saliency=kind) for kind, episode in episodes.items()}
            plain, seconds = timed(one_at_a_time, policy, episodes["sarfa"].observation)
            pairs = [(cv2.resize(plain[kind], frame.shape[1::-1]), ours[kind][0].saliency) for kind in ours]
            rows.append(
                [seconds, ours["perturbation"][1], *(np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs)]
            )
        slow, quick, *likeness = np.nanmean(rows, axis=0)
        shown = [
            f"{mean:.3f} (least {least:.2f})" for mean, least in zip(likeness, np.nanmin(rows, 0)[2:], strict=True)
        ]
        print(f"| {threads} | {1000 * slow:.0f} | {1000 * quick:.1f} | {slow / quick:.1f} | {' | '.join(shown)} |")


def beside_a_greedy_client(name, frames):
    with served(name) as address, attnpolicy.connect(address) as policy, NamedTemporaryFile(suffix=".npy") as file:
        np.save(file.name, frames)
        episode, times, maps = policy.episode(), {False: [], True: []}, 0
        for greedy in (False, True) * 3:
            if greedy:
                other = subprocess.Popen([sys.executable, "-c", GREEDY, address, file.name], stdout=subprocess.PIPE)
                other.stdout.readline()
            until = time.perf_counter() + 1.5
            for frame in itertools.takewhile(
                lambda _, until=until: time.perf_counter() < until, itertools.cycle(frames)
            ):
                times[greedy].append(timed(episode.act, frame)[1])
                time.sleep(0.002)  # a robot's pace; flat out, a client's calls would bunch between two maps
            if greedy:
                other.kill()
                maps += other.communicate()[0].count(b"\n")
    (p50, p99), (busy50, busy99) = (1000 * np.percentile(times[greedy], [50, 99]) for greedy in times)
    print(
        f"\nAn action's p50 / p99: {p50:.2f} / {p99:.2f} ms alone, and {busy50:.2f} / {busy99:.2f} ms beside a client"
    )
    print(f"that gets {maps / 4.5:.0f} sarfa maps a second. The p99 grows {busy99 / p99:.2f} times.")


def on_ball_and_paddles(steps):
    shares = []
    for step in steps:
        field, things = step.frame[34:194], np.zeros(step.frame.shape[:2], np.uint8)
        things[34:194] = (field != np.median(field, axis=(0, 1))).any(axis=2)
        near = cv2.dilate(things, np.ones((11, 11), np.uint8)) > 0
        shares.append((step.decision.saliency[near].sum() / step.decision.saliency.sum(), near.mean()))
    mass, area = np.mean(shares, axis=0)
    print(
        f"Ball, paddles and 5 pixels around: {area:.1%} of the area, {mass:.1%} of attention: {mass / area:.1f} times"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?", default="pong")
    name = parser.parse_args().policy
    cv2.setNumThreads(1)
    policy = attnpolicy.load(name)
    with open_worlds(choose(policy.spec), 1) as worlds:
        played = rollout(policy, worlds, [Game(0, saliency="attention" if policy.spec.attention else None)])
        steps = [step for [step] in itertools.islice(played, 30, 1530)]
    against_the_plain_method(name, [step.frame for step in steps[:300]])
    beside_a_greedy_client(name, [step.frame for step in steps[:100]])
    if policy.spec.attention and "Pong" in policy.spec.env.id:
        on_ball_and_paddles(steps)
