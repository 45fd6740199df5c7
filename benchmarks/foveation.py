"""Foveation's saliency map beside OpenCV's contrib implementation, on frames of HealthGathering.

It needs the `doom` extra, and opencv-contrib-python-headless in place of opencv-python-headless.
"""

import cv2
import numpy as np
import torch

from attnpolicy.envs import describe, open_worlds
from attnpolicy.frames import prepare
from attnpolicy.training.foveation import SpectralSaliency
from attnpolicy.training.recipes import RECIPES

FRAMES, ALPHA = 200, 0.69


def played(resolution):
    spec, rng = describe("VizdoomHealthGathering-v1"), np.random.default_rng(0)
    with open_worlds(spec.changed(options=spec.options | {"screen_resolution": resolution}), 1) as [world]:
        for seed in range(FRAMES // 20):
            world.start(seed)
            for step in range(60):
                frame = world.receive().frame
                world.send(int(rng.integers(1, 3)))
                if step % 3 == 0:
                    yield frame


def ours(picture):  # [3, h, w]
    found = SpectralSaliency(*picture.shape)(torch.from_numpy(picture[None] / np.float32(255)))[0, 0].numpy()
    return found / found.max()


def opencv(frame):
    found = cv2.saliency.StaticSaliencySpectralResidual_create().computeSaliency(frame[..., ::-1].copy())[1]
    return cv2.resize(found, (64, 64), interpolation=cv2.INTER_AREA)


def main():
    if not hasattr(cv2, "saliency"):
        raise ModuleNotFoundError("No module named 'cv2.saliency'", name="opencv-contrib-python-headless")
    print("| Frame | Ours reads | OpenCV reads | Median correlation | Lowest | Mean difference in a pixel's weight |")
    print("| --- | --- | --- | --- | --- | --- |")
    for resolution in ("RES_160X120", "RES_512X384"):
        frames = list(played(resolution))
        whole, small = [f.transpose(2, 0, 1) for f in frames], [prepare(RECIPES["unreal"].frames, f) for f in frames]
        theirs = [opencv(frame) for frame in frames]
        for name, pictures in (("The whole frame", whole), ("84×84", small)):  # noqa: RUF001
            pairs = list(zip(map(ours, pictures), theirs, strict=True))
            alike = [np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in pairs]
            apart = (1 - ALPHA) * np.mean([np.abs(a - b).mean() for a, b in pairs])
            size = resolution[4:].replace("X", "×")  # noqa: RUF001
            print(f"| {size} | {name} | The whole frame | {np.median(alike):.3f} | {min(alike):.3f} | {apart:.4f} |")


if __name__ == "__main__":
    main()
