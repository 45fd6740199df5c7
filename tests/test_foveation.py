"""Foveation, with the spectral residual and with a saliency model from a file."""

from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
import toys  # noqa: F401 (it registers Cue-v0)
from hypothesis import given
from hypothesis import strategies as st
from training_toys import CPU

import attnpolicy
from attnpolicy.envs import describe
from attnpolicy.errors import InputError
from attnpolicy.spec import FrameSpec
from attnpolicy.training import trainer
from attnpolicy.training.export import export_run
from attnpolicy.training.foveation import Foveation
from attnpolicy.training.recipes import assign, make_plan
from attnpolicy.training.settings import SightSettings

FRAMES = FrameSpec(height=64, width=64, colour="rgb", stack=1)
OPENCV_MAP = Path(__file__).with_name("opencv_saliency.png")  # of `scene()`, by StaticSaliencySpectralResidual


def scene():
    picture = cv2.resize(np.random.default_rng(0).integers(60, 140, (24, 24, 3), dtype=np.uint8), (64, 64))
    picture[10:16, 40:50], picture[44:52, 12:17] = (250, 240, 20), (10, 10, 30)
    return picture


def weights(picture, **settings):
    front_end = Foveation(FRAMES.frame_shape, SightSettings(backbone="nature", **settings), FRAMES)
    return front_end(torch.from_numpy(picture).permute(2, 0, 1)[None] / 255)[0, 0].numpy()


def test_the_spectral_map_agrees_with_opencvs():
    theirs, ours = cv2.imread(str(OPENCV_MAP), cv2.IMREAD_GRAYSCALE) / 255, weights(scene(), alpha=0)
    assert np.corrcoef(theirs.ravel(), ours.ravel())[0, 1] > 0.99 and np.abs(theirs - ours).mean() < 0.02


@given(st.floats(0, 1))
def test_alpha_lifts_the_map_towards_one(alpha):
    saliency = weights(scene(), alpha=0)
    assert saliency.max() == pytest.approx(1)
    assert np.allclose(weights(scene(), alpha=alpha), saliency + alpha * (1 - saliency), atol=1e-6)


def model(path, signature, body, opset=13):
    text = f'<ir_version: 8, opset_import: ["": {opset}]> saliency {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


BRIGHTEST = {  # each makes the brightest pixels salient
    "fixed, old and scaled by its batch": (
        "(float[1, 3, 30, 40] observation) => (float[1, 1, 30, 40] values)",
        "grey = ReduceMean <axes = [1]> (observation) top = ReduceMax (grey) "
        "one = Constant <value = float {1}> () more = Add (top, one) values = Div (grey, more)",
        11,
    ),
    "free, new and of bytes": (
        "(uint8[B, H, W, 1] x) => (float[B, H, W, 1] y)",
        "y = Cast <to = 1> (x)",
        21,
    ),
}


@pytest.mark.parametrize("kind", BRIGHTEST)
def test_a_saliency_model_is_trained_with_and_lives_on_in_the_run_and_the_policy(kind, tmp_path):
    (tmp_path / "private").mkdir()
    source = model(tmp_path / "private" / "eyes.onnx", *BRIGHTEST[kind])
    settings = ["steps=100", "rollout=4", "frames.height=36", "frames.width=48", "evaluation_games=1"]
    plan = make_plan("attentive-unreal", describe("Cue-v0"))
    plan = assign(plan, [*settings, "network.alpha=0.5", f"network.saliency_model={source}"])
    trainer.train(plan, tmp_path / "run", CPU)
    source.unlink()
    assert export_run(tmp_path / "run", tmp_path / "p.onnx") < 1e-4
    policy, frame = attnpolicy.load(tmp_path / "p.onnx"), np.zeros((36, 48, 3), np.uint8)
    frame[4:12, 30:42] = 200
    seen = policy.episode().act(frame, saliency="attention").saliency
    assert seen[8, 36] == pytest.approx(1) and seen[28, 10] == pytest.approx(0.5)
    assert b"private" not in (tmp_path / "p.onnx").read_bytes() and "eyes.onnx" in policy.spec.provenance.command


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[1, 8] x) => (float[1, 8] y)", "y = Relu (x)", "takes one RGB or grey image"),
        ("(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y)", "y = Relu (x)", r"has the shape \[1, 3, 8, 8\]"),
        ("(float[1, 1, 8, 8] x) => (float[1, 1, 8, 8] y)", "y = RandomNormalLike (x)", "is random"),
    ],
)
def test_a_model_that_gives_no_map_is_refused(signature, body, message, tmp_path):
    with pytest.raises(InputError, match=message):
        weights(scene(), saliency_model=str(model(tmp_path / "m.onnx", signature, body)))
    with pytest.raises(InputError, match="Name an ONNX saliency model"):
        weights(scene(), saliency_model=str(tmp_path / "missing.onnx"))
