"""The three kinds of map through each interface, and the scores that say how far to trust them."""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import cv2
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import gaussian_filter
from serving_toys import Code, refusal, rgb, stream, write_counter
from toys import Recorder, flat, noise, serving

import attnpolicy
from attnpolicy import InputError
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.explain.run import Sight, explain
from attnpolicy.frames import prepare
from attnpolicy.local import LocalPolicy
from attnpolicy.model import OnnxModel, Outputs
from attnpolicy.saliency import Probes, sarfa
from attnpolicy.spec import METADATA_KEY, FrameSpec, PolicySpec

KINDS = ["perturbation", "sarfa"]
SPOT = (slice(50, 66), slice(108, 124))  # of a 210 by 160 frame


class Spot(Recorder):
    """Prefers its first action by the contrast in one off-centre patch of the frame, and reads nothing else."""

    def __init__(self, resize="stretch"):
        super().__init__(PolicySpec(frames=FrameSpec(height=80, width=80, resize=resize), actions=tuple("abc")))
        marked = flat(0, 210, 160)
        marked[SPOT] = 255
        self.patch = prepare(self.spec.frames, marked)[0] > 200

    def run(self, observations, attention=False, carried=None):
        self.batches.append(len(observations))
        contrast = observations[:, -1, self.patch].std(axis=1, dtype=np.float32) / 20
        return Outputs(contrast[:, None] * np.float32([1, 0, 0]), None)


def peak(saliency, scale=1):
    return tuple(int(scale * at) for at in np.unravel_index(saliency.argmax(), saliency.shape))


def inside(place):
    return all(span.start <= at < span.stop for at, span in zip(place, SPOT, strict=True))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
def test_the_map_peaks_in_the_patch_that_the_policy_reads_through_every_interface(resize, kind):
    frame, model = noise(0, 210, 160), Spot(resize)
    local = LocalPolicy("", model).episode().act(frame, saliency=kind).saliency
    assert inside(peak(local)) and local.shape == (210, 160) and local.min() == 0 and 0.9 < local.max() <= 1
    with serving({"spot": model}) as address, attnpolicy.connect(address) as policy, stream(address) as ask:
        assert policy.episode().act(frame, saliency=kind).saliency == pytest.approx(local, abs=1e-4)
        raw = ask(rgb(frame, pb.Saliency.Value(f"SALIENCY_{kind.upper()}")))[0].saliency
        assert np.frombuffer(raw.pixels, np.uint8).reshape(210, 160) / 255 == pytest.approx(local, abs=0.003)
        image = triton.InferInput("frame", [1, 210, 160, 3], "UINT8").set_data_from_numpy(frame[None])
        with triton.InferenceServerClient(address) as client:
            result = client.infer("spot", [image], sequence_id=1, sequence_start=True, parameters={"saliency": kind})
        assert result.as_numpy("saliency")[0] == pytest.approx(local, abs=1e-4)


@pytest.mark.parametrize(("form", "magic"), [("jpeg", b"\xff\xd8"), ("png", b"\x89PNG")])
def test_a_small_map_and_a_ready_overlay_through_every_interface(form, magic):
    frame, model = noise(0, 210, 160), Spot()
    local = LocalPolicy("", model).episode().act(frame, saliency="sarfa", map_side=105, overlay=form)
    picture = cv2.imdecode(np.frombuffer(local.overlay, np.uint8), cv2.IMREAD_COLOR).astype(int)
    assert local.overlay.startswith(magic) and picture.shape == (105, 80, 3) == (*local.saliency.shape, 3)
    assert inside(peak(local.saliency, 2)) and inside(peak(picture[..., 1] - picture[..., 2], 2))
    with serving({"spot": model}) as address, stream(address) as ask, triton.InferenceServerClient(address) as client:
        options = {"map_side": 105, "overlay": pb.Encoding.Value(f"ENCODING_{form.upper()}")}
        assert ask(rgb(frame, pb.SALIENCY_SARFA, step=options))[0].saliency.image == local.overlay
        assert refusal(ask, rgb(frame, step=options))[0] == Code.INVALID_ARGUMENT
        image = triton.InferInput("frame", [1, 210, 160, 3], "UINT8").set_data_from_numpy(frame[None])
        options = {"saliency": "sarfa", "map_side": 105, "overlay": form}
        result = client.infer("spot", [image], sequence_id=1, sequence_start=True, parameters=options)
        assert result.as_numpy("overlay")[0] == local.overlay and result.as_numpy("saliency").shape == (1, 105, 80)


def test_a_policy_without_attention_names_the_other_kinds():
    with pytest.raises(InputError, match='"perturbation" or "sarfa"'):
        LocalPolicy("", Spot()).episode().act(noise(0), saliency="attention")


def test_probes_leave_a_recurrent_episode_alone(tmp_path):
    file = write_counter(tmp_path / "n.onnx")
    with serving({"n": OnnxModel(file)}) as address, attnpolicy.connect(address) as remote:
        for episode in (attnpolicy.load(file).episode(), remote.episode()):
            decisions = [episode.act(noise(0), saliency=kind, reward=2) for kind in (*KINDS, None)]
            assert [decision.values[:2].tolist() for decision in decisions] == [[1, 2], [2, 4], [3, 6]]
            assert np.greater(peak(decisions[0].saliency), (18, 24)).all()  # it reads the last pixel


def test_probes_use_the_full_precision_model():
    rounded = Spot()
    rounded.original = Spot()
    LocalPolicy("", rounded).episode().act(noise(0, 210, 160), saliency="sarfa")
    assert rounded.batches == [1] and sum(rounded.original.batches) > 50


def test_actions_go_on_while_a_map_is_made():
    model = Spot()
    with serving({"spot": model}) as address, attnpolicy.connect(address) as slow, attnpolicy.connect(address) as quick:
        quick.act([quick.episode() for _ in range(7)], [flat(0)] * 7)
        with ThreadPoolExecutor() as pool:
            maps = pool.submit(slow.act, [slow.episode() for _ in range(8)], [noise(0, 210, 160)] * 8, saliency="sarfa")
            while not maps.done():
                quick.act([quick.episode() for _ in range(7)], [flat(0)] * 7)
    first = next(at for at, size in enumerate(model.batches) if size in (8, 15))
    assert sum(a != 7 and b == 7 for a, b in pairwise(model.batches[first:])) > 8  # more than once for each map


def run(probes, network):
    stacks = 0
    for batch in probes.batches():
        probes.record(network(batch))
        stacks += len(batch)
    return stacks


def test_skipping_and_refining_agree_with_every_probe_made_the_plain_way():
    network = lambda stacks: attnpolicy.load("pong").model.run(stacks).values  # noqa: E731
    stack = np.full((4, 64, 64), 87, np.uint8)
    for at, plane in enumerate(stack):
        plane[30 + at, 35 + 2 * at], plane[20:25, 56:58], plane[40:45, 6:8] = 236, 147, 148
    clean, places = stack.astype(float), (np.arange(13) + 0.5) * 64 / 13 - 0.5
    bells = np.exp(-((np.arange(64) - places[:, None]) ** 2) / 50)
    masks = (bells[:, None, :, None] * bells[None, :, None, :]).reshape(-1, 1, 64, 64)
    after = network((clean + masks * (gaussian_filter(clean, (0, 3, 3)) - clean)).round().astype(np.uint8))
    [before], probes = network(stack[None]), Probes(stack)
    assert run(probes, network) < 169 / 2
    plain = {"perturbation": np.square(after - before).sum(axis=1), "sarfa": sarfa(before, after, before.argmax())}
    for kind, scores in plain.items():
        assert np.corrcoef(probes.map(kind, before.argmax()).ravel(), scores)[0, 1] > 0.95


def test_sarfa_on_paper():
    before = np.log([0.5, 0.25, 0.25])
    after = np.log([[0.2, 0.4, 0.4], [0.2, 0.6, 0.2], [0.6, 0.2, 0.2]])
    kept = 1 / (1 + 0.75 * np.log(1.5) + 0.25 * np.log(0.5))
    assert sarfa(before, after, 0) == pytest.approx([0.6 / 1.3, 0.6 * kept / (0.3 + kept), 0])
    assert sarfa(np.array([100.0, 0]), np.array([[90.0, 0], [110, 0]]), 0).astype(bool).tolist() == [True, False]


@given(
    arrays(np.uint8, st.tuples(st.just(2), st.integers(1, 24), st.integers(1, 24))), st.integers(1, 3), st.booleans()
)
def test_any_stack_gets_a_map_from_0_to_1(stack, actions, forbidden):
    def network(stacks):
        values = stacks.reshape(len(stacks), -1)[:, [0] * actions] * np.arange(1, actions + 1, dtype=np.float32)
        return np.hstack([values, np.full((len(stacks), int(forbidden)), -np.inf, np.float32)])

    run(probes := Probes(stack), network)
    for kind in KINDS:
        saliency = probes.map(kind, actions - 1)
        assert saliency.min() >= 0 and saliency.max() in (0, 1)
        assert np.ptp(stack[0]) or not saliency.any()


@pytest.fixture(scope="module")
def decoy_policy(tmp_path_factory):
    """Names the third of the lower half that a dim cue is in, by its edges. It never reads the upper half."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        cue (uint8[B, 1, 48, 48] observation) => (float[B, 3] values) {
            pixels = Cast <to = 1> (observation)
            steps = Conv <pads = [0, 0, 0, 1]> (pixels, difference)
            edges = Relu (steps)
            flat = Flatten (edges)
            values = MatMul (flat, head)
        }""")
    head = np.zeros((48, 3, 16, 3), np.float32)
    head[24:] = np.eye(3)[:, None] / 100
    weights = {"difference": np.float32([[[[-1, 1]]]]), "head": head.reshape(-1, 3)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    spec = PolicySpec(frames=FrameSpec(height=48, width=48, stack=1), actions=("<b>", "</script>", "c"))
    onnx.helper.set_model_props(model, {METADATA_KEY: spec.model_dump_json()})
    onnx.save(model, path := tmp_path_factory.mktemp("decoy") / "decoy.onnx")
    return path


def decoy_frames(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        frame, top, left, decoy = flat(40, 48, 48), rng.integers(28, 42), 16 * rng.integers(3) + 6, rng.integers(18)
        frame[top : top + 5, left : left + 5] = 100
        frame[2:20, decoy : decoy + 30] = rng.choice([150, 255], (18, 30, 1))
        yield frame


def spectral_residual(stack):
    spectrum = np.fft.fft2(stack[-1])
    level = np.log1p(np.abs(spectrum))
    residual = np.exp(level - cv2.blur(level, (3, 3)) + 1j * np.angle(spectrum))
    saliency = cv2.GaussianBlur(np.abs(np.fft.ifft2(residual)) ** 2, (0, 0), 2)
    return np.float32(saliency / saliency.max())


def test_the_true_map_passes_and_a_spectral_map_fails_locally_and_served(decoy_policy, tmp_path):
    own = {"true": lambda stack: np.float32(stack[-1] == 100), "spectral": spectral_residual}
    with serving({"decoy": OnnxModel(decoy_policy)}) as address, attnpolicy.connect(address) as remote:
        local, served = (
            {
                row.kind: row
                for row in explain(policy, map(Sight, decoy_frames(20)), tmp_path, steps=20, own_maps=own).maps
            }
            for policy in (attnpolicy.load(decoy_policy), remote)
        )
    verdicts = {
        "perturbation": "pass",
        "sarfa": "pass",
        "true": "pass",
        "spectral": "fail",
        "random": None,
        "edges": None,
    }
    assert {kind: row.verdict for kind, row in local.items()} == verdicts
    assert {kind: row.verdict for kind, row in served.items()} == verdicts
    assert local["perturbation"].random_head < 0.5 and served["perturbation"].random_head is None
    assert local["true"].kept == pytest.approx(25 / 48**2, abs=1e-4)


def test_explain_draws_a_game(cli, tmp_path):
    assert "Page: " in cli("explain", "pong", "--steps", 30, "--skip", 40, "--out", tmp_path)
    result = json.loads((tmp_path / "explain.json").read_text())
    attention = result["maps"][0]
    assert [row["kind"] for row in result["maps"]] == ["attention", *KINDS, "random", "edges"]
    assert (result["version"], attention["deletion"]["verdict"], attention["random_head"]) == (1, "pass", 1)
    assert cv2.VideoCapture(str(tmp_path / "explain.webm")).get(cv2.CAP_PROP_FRAME_COUNT) == 30


def test_explain_draws_one_image_and_the_page_shows_names_as_text(cli, decoy_policy, tmp_path):
    cv2.imwrite(str(tmp_path / "one.png"), next(decoy_frames(1)))
    assert "inconclusive" in cli("explain", decoy_policy, "--frames", tmp_path / "one.png", "--out", tmp_path)
    assert "Skip fewer" in cli(
        "explain", decoy_policy, "--frames", tmp_path / "one.png", "--skip", 1, "--out", tmp_path, status=2
    )
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    command = [browser, *flags, "--dump-dom", (tmp_path / "explain.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert len(re.findall(r'<img [^>]*src="data:image/jpeg', page)) == 3
    assert ">&lt;b&gt;</span>" in page and ">&lt;/script&gt;</span>" in page
