"""Time the perturbations beside imagecorruptions-imaug (`speed`), or derive their severities (`calibrate`).

Both need `pip install imagecorruptions-imaug`, which brings scikit-image and its photographs.
"""

import argparse
import random
import time
from collections import defaultdict
from statistics import geometric_mean, median

import cv2
import numpy as np
from imagecorruptions import corrupt
from scipy.optimize import brentq
from skimage import data

from attnpolicy.robustness.perturbations import CATALOGUE, make
from attnpolicy.robustness.perturbations.sheet import sample_frame

PEERS = {name: name for name in CATALOGUE if name.endswith(("noise", "blur"))} | {
    "brightness": "brightness",
    "contrast": "contrast",
    "saturation": "saturate",
    "jpeg": "jpeg_compression",
    "pixelation": "pixelate",
    "fog": "fog",
    "snow": "snow",
}
IN_PIXELS = ("gaussian_blur", "defocus_blur", "motion_blur", "pixelation")  # the peer's sizes ignore the frame's
UNLIKE = ("brightness", "saturation", "fog", "snow")  # the same job by another formula
IMAGENET_SIDE = 224
SEVERITIES = range(1, 6)
EPISODE, ROUNDS = 50, 3  # our time includes starting an episode, and what is prepared once in it
BY_CHANGE = ("hue_rotation", "darkness", "gamma", "flicker", "vignette", "occlusion", "fog", "snow", "distractors")


def change(before, after):
    """The root mean square difference, in grey levels."""
    return cv2.norm(before, after) / before.size**0.5


def milliseconds(work, frames):
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began) / frames


def contenders(name, severity, frame):
    """Each is some work, with the number of frames in it."""

    def episode(perturbation):
        effect = perturbation.start(0)
        for index in range(EPISODE):
            last = effect.frame(frame, index)
        return last

    ours = make(name, severity=severity)
    found = {"ours": (lambda: episode(ours), EPISODE)}
    if name in PEERS:
        found["peer"] = lambda: corrupt(frame, severity, PEERS[name]), 1
    if name in IN_PIXELS:
        matched = ours.with_strength(ours.strength * IMAGENET_SIDE / min(frame.shape[:2]))
        found["matched"] = lambda: episode(matched), EPISODE
    return found


def speed(frame, names):
    runs = [(n, s, *entry) for n in names for s in SEVERITIES for entry in contenders(n, s, frame).items()]
    changes = {(name, severity, who): change(frame, work()) for name, severity, who, (work, _) in runs}  # and warm up
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, severity, who, entry in random.sample(runs, len(runs)):
            if who == "peer":
                entry[0]()  # ours has warm caches for all but its first frame
            times[name, severity, who].append(milliseconds(*entry))

    def typical(name, who):
        return geometric_mean(median(times[name, severity, who]) for severity in SEVERITIES)

    print(f"\n{frame.shape[0]} rows by {frame.shape[1]}: ms a frame, and the change in grey levels at severity 3\n")
    print(
        "| Perturbation | Peer | Ours | Times faster | With our own sizes | Change: peer, ours |\n" + "| --- " * 6 + "|"
    )
    ratios = {}
    for name in (name for name in names if name in PEERS):
        who = "matched" if name in IN_PIXELS else "ours"
        peer, ours = typical(name, "peer"), typical(name, who)
        ratios[name] = matched, own = peer / ours, peer / typical(name, "ours")
        changed = f"{changes[name, 3, 'peer']:.0f}, {changes[name, 3, who]:.0f}"
        print(f"| `{name}`{'*' * (name in UNLIKE)} | {peer:.2f} | {ours:.3f} | {matched:.1f} | {own:.1f} | {changed} |")
    alike = [ratio for name, ratio in ratios.items() if name not in UNLIKE]
    for label, group in (("Geometric mean", ratios.values()), ("The same, without those marked *", alike)):
        if group:
            print("| {} | | | {:.1f} | {:.1f} | |".format(label, *map(geometric_mean, zip(*group, strict=True))))
    print("\nWithout a peer:", ", ".join(f"{n} {typical(n, 'ours'):.3f}" for n in names if n not in PEERS))


def calibrate():
    games = [sample_frame(None, f"ALE/{game}-v5") for game in ("Pong", "Breakout", "MsPacman", "Seaquest")]
    photographs = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    frames = games + [cv2.resize(p, (300, IMAGENET_SIDE), interpolation=cv2.INTER_AREA) for p in photographs]

    def mean_change(perturbation):
        pairs = [(frame, seed) for frame in frames for seed in range(16 * len(frame), 16 * len(frame) + 16)]
        return np.mean([change(frame, perturbation(frame, seed)) for frame, seed in pairs])

    def solve(kind, goal):
        def excess(strength):
            return mean_change(make(kind.name, round(strength) if kind.whole else strength)) - goal

        return kind.limit if excess(kind.limit) < 0 else brentq(excess, kind.neutral, kind.limit, rtol=0.002)

    measured = {
        name: [mean_change(make(name, strength)) for strength in kind.severities]
        for name, kind in CATALOGUE.items()
        if not kind.remembers
    }
    ladder = np.median([measured[name] for name in PEERS if name not in (*BY_CHANGE, "saturation")], axis=0)
    print("The median change of those with ImageNet-C's strengths:", ladder.round(1))
    for name, changes in measured.items():
        wanted = [float(f"{solve(CATALOGUE[name], goal):.2g}") for goal in ladder] if name in BY_CHANGE else ""
        print(f"{name:16} changes", *(f"{value:5.1f}" for value in changes), "needs" * bool(wanted), wanted)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("speed", "calibrate"), nargs="?", default="speed")
    parser.add_argument(
        "names", nargs="*", default=[name for name, kind in CATALOGUE.items() if kind.alters == "frames"]
    )
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    if arguments.job == "calibrate":
        calibrate()
    else:
        speed(sample_frame(None, "ALE/MsPacman-v5"), arguments.names)
        speed(cv2.resize(data.coffee(), (640, 480)), arguments.names)
