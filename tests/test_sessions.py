"""The faster ways to run a policy file: captured graphs, as far as a CPU can show them, and int8."""

import numpy as np
import onnx
import pytest
from serving_toys import write_counter
from toys import CUE_SPEC, noise

import attnpolicy
from attnpolicy.agents import shipped
from attnpolicy.sessions import CUDA, CapturedSession, open_session
from attnpolicy.spec import METADATA_KEY

# Each has a CUDA kernel that leaves its output on the GPU. `Shape` does not, and would prevent capture.
ON_THE_GPU = {
    *("Add", "Cast", "Concat", "Conv", "ConvTranspose", "Div", "Gemm", "InstanceNormalization", "LayerNormalization"),
    *("MatMul", "Mul", "Relu", "Reshape", "Sigmoid", "Split", "Squeeze", "Sub", "Transpose"),
}


def test_bound_buffers_give_the_plain_sessions_answers_at_every_batch_size(tmp_path):
    rng = np.random.default_rng(0)
    for path in (shipped()["pong"], write_counter(tmp_path / "n.onnx")):
        plain = open_session(path.read_bytes(), "")
        captured, names = CapturedSession(plain, plain, "cpu"), [port.name for port in plain.get_outputs()]
        results = []
        for count in (64, 1, 3, 4, 17, 1):
            feeds = {
                port.name: rng.integers(256, size=(count, *port.shape[1:])).astype("u1" if "int" in port.type else "f4")
                for port in plain.get_inputs()
            }
            results += zip(captured.run(names, feeds), plain.run(names, feeds), strict=True)
        assert all(got == pytest.approx(want, abs=1e-4) for got, want in results)  # no later run overwrote one


def test_pong_has_only_operators_that_stay_on_the_gpu():
    assert {node.op_type for node in onnx.load(shipped()["pong"]).graph.node} <= ON_THE_GPU


def test_cuda_is_really_used_or_refused():
    try:
        policy = attnpolicy.load("pong", device="cuda")
    except attnpolicy.InputError as error:
        assert "cannot use CUDA" in str(error)
    else:
        on_cpu = attnpolicy.load("pong").episode().act(noise(0)).values
        assert policy.model.provider == CUDA and policy.episode().act(noise(0)).values == pytest.approx(
            on_cpu, abs=1e-4
        )


def write_wide_cue(path, offset):
    """The cue policy as one large layer. A large `offset` on every value leaves int8 no room to tell them apart."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        cue (uint8[B, 4, 12, 12] observation) => (float[B, 3] values) {
            pixels = Cast <to = 1> (observation)
            flat = Flatten (pixels)
            hidden = MatMul (flat, wide)
            values = MatMul (hidden, narrow)
        }""")
    wide = np.zeros((4, 12, 3, 4, 16), np.float32)
    wide[-1, :, :, :, :3] = np.eye(3)[:, None]
    weights = {"wide": wide.reshape(-1, 16) + offset, "narrow": np.eye(16, 3, dtype=np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.helper.set_model_props(model, {METADATA_KEY: CUE_SPEC.changed(attention=False).model_dump_json()})
    onnx.save(model, path)
    return path


def test_int8_is_written_only_where_it_plays_the_same(cli, tmp_path):
    output, options = tmp_path / "int8.onnx", ("--int8", "--env", "toys:Cue-v0", "-o")
    assert "same action on only" in cli("export", write_wide_cue(tmp_path / "a.onnx", 500), *options, output, status=2)
    assert not output.exists()
    assert "in int8" in cli("export", write_wide_cue(tmp_path / "b.onnx", 0), *options, output)
    check = attnpolicy.load(output).spec.int8
    assert (check.agreement, check.retention, check.episodes) == (1, 1, 25)
    maps = [
        attnpolicy.load(f).episode().act(noise(0), saliency="perturbation").saliency
        for f in (output, tmp_path / "b.onnx")
    ]
    assert np.array_equal(*maps) and maps[0].any()  # the file carries its full precision
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(output).graph.node}
