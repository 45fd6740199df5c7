"""The Open Inference Protocol, through the real tritonclient."""

import subprocess
import sys
from queue import SimpleQueue

import cv2
import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from serving_toys import Code, Echo, eventually, refusal, slow_echo, tensors, write_counter
from toys import Recorder, flat, serving
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from attnpolicy.model import OnnxModel


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    counter = OnnxModel(write_counter(tmp_path_factory.mktemp("models") / "n.onnx"))
    with serving({"echo": Echo(), "cue": Recorder(), "counter": counter}) as address:
        yield address


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def frame(level):
    return tensors(frame=flat(level)[None])


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("cue")
    assert not client.is_model_ready("none") and not client.is_model_ready("cue", "9")
    assert client.get_server_metadata().extensions == ["sequence", "sequence(string_id)"]
    found = client.get_model_metadata("cue")
    assert {tensor.name: tensor.shape for tensor in (*found.inputs, *found.outputs)} == {
        "frame": [1, -1, -1, 3],
        "observation": [-1, 4, 12, 12],
        "action": [-1],
        "values": [-1, 3],
        "saliency": [-1, -1, -1],
        "overlay": [-1],
    }


def test_a_batch_of_stacks_gets_all_outputs_or_those_asked_for(client):
    stacks = np.zeros((70, 4, 12, 12), np.uint8)
    stacks[::2, -1, :, 8:] = 255
    result = client.infer("cue", tensors(observation=stacks), request_id="mine")
    assert result.as_numpy("action").tolist() == [2, 0] * 35 and result.as_numpy("values")[0].tolist() == [0, 0, 1]
    assert np.array_equal(result.as_numpy("saliency"), stacks[:, -1] / 255)
    assert (result.get_response().id, result.get_response().model_version) == ("mine", "1")
    result = client.infer("cue", tensors(observation=stacks), outputs=[triton.InferRequestedOutput("values")])
    assert [output.name for output in result.get_response().outputs] == ["values"]


def test_sequences_are_episodes(client):
    def values(level, sequence, **flags):
        return client.infer("echo", frame(level), sequence_id=sequence, **flags).as_numpy("values")[0].tolist()

    values(1, 7, sequence_start=True)
    values(10, "7", sequence_start=True)
    assert values(2, 7) == [1, 1, 1, 2] and values(20, "7") == [10, 10, 10, 20]
    with pytest.raises(InferenceServerException, match="INTERNAL"):
        values(255, 7)
    assert values(3, 7) == [1, 1, 2, 3] and values(4, 7, sequence_start=True) == [4] * 4
    assert values(5, 7, sequence_end=True) == [4, 4, 4, 5]
    assert values(6, 8, sequence_start=True, sequence_end=True) == [6] * 4
    for ended in (7, 8):
        with pytest.raises(InferenceServerException, match="sequence_start"):
            values(1, ended)


def test_a_png_gets_a_map_of_its_own_size(client):
    image = flat(0, 90, 120)
    image[:, :30] = 255
    png = np.array([cv2.imencode(".png", image)[1].tobytes()], object)
    result = client.infer("cue", tensors(frame=png), sequence_id=1, sequence_start=True, sequence_end=True)
    assert result.as_numpy("saliency").shape == (1, 90, 120) and result.as_numpy("saliency")[0, 45, 5] == 1


def test_the_stream_keeps_recurrent_state_and_outlives_a_mistake(client):
    results = SimpleQueue()
    client.start_stream(lambda result, error: results.put(error or result.as_numpy("values")[0].tolist()))
    earning = tensors(frame=flat(3)[None], reward=np.array([2], np.float32))
    client.async_stream_infer("counter", frame(1), sequence_id=1, sequence_start=True)
    client.async_stream_infer("counter", frame(2), sequence_id=2, sequence_start=True)
    client.async_stream_infer("counter", frame(9), sequence_id=3)
    client.async_stream_infer("counter", earning, sequence_id=1, sequence_end=True)
    client.stop_stream()
    first, second, mistake, last = (results.get(timeout=30) for _ in range(4))
    assert (first, second, last) == ([1, 0, 1], [1, 0, 2], [2, 2, 3]) and "unknown" in mistake.message()


def test_one_sequences_requests_take_turns():
    with serving({"echo": slow_echo()}) as address, triton.InferenceServerClient(address) as client:
        results = SimpleQueue()
        client.infer("echo", frame(1), sequence_id=1, sequence_start=True)
        for _ in range(3):
            client.async_infer("echo", frame(2), lambda result, error: results.put(result), sequence_id=1)
        assert sorted(results.get(timeout=30).as_numpy("values").sum() for _ in range(3)) == [5, 6, 7]


def test_sequences_are_limited_and_expire():
    with serving({"echo": Echo()}, episodes=1, idle_seconds=1) as address, triton.InferenceServerClient(address) as c:
        c.infer("echo", frame(1), sequence_id=1, sequence_start=True)
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            c.infer("echo", frame(1), sequence_id=2, sequence_start=True)
        eventually(lambda: address.metric("attnpolicy_episodes") == 0)
        with pytest.raises(InferenceServerException, match="idle too long"):
            c.infer("echo", frame(1), sequence_id=1)


def request(shape=(1, 1, 1, 3), contents=(9, 9, 9), name="frame", datatype="UINT8", **fields):
    tensor = {"name": name, "datatype": datatype, "shape": shape, "contents": {"uint_contents": contents}}
    begin = {"sequence_id": {"uint64_param": 2**63}, "sequence_start": {"bool_param": True}}
    return service_pb2.ModelInferRequest(**{"model_name": "echo", "inputs": [tensor], "parameters": begin} | fields)


@pytest.mark.parametrize(
    ("mistake", "code", "cause"),
    [
        (request(shape=(1, 2, 1, 3)), Code.INVALID_ARGUMENT, "has 3 bytes"),
        (request(shape=(-1, -1, 1, 3)), Code.INVALID_ARGUMENT, "has 3 bytes"),
        (request(shape=(1, 3, 1, 1)), Code.INVALID_ARGUMENT, "[1, height, width, 3]"),
        (request(contents=(9, 9, 256)), Code.INVALID_ARGUMENT, "above 255"),
        (request(datatype="FP32"), Code.INVALID_ARGUMENT, "is UINT8"),
        (request(name="image"), Code.INVALID_ARGUMENT, "frame, observation"),
        (request(name="observation"), Code.INVALID_ARGUMENT, "Within a sequence"),
        (request(name="observation", parameters={}), Code.INVALID_ARGUMENT, "[-1, 4, 12, 12]"),
        (request(name="observation", parameters={}, model_name="counter"), Code.INVALID_ARGUMENT, "recurrent"),
        (request(raw_input_contents=[b"999"]), Code.INVALID_ARGUMENT, "or every one"),
        (request(parameters={}), Code.INVALID_ARGUMENT, "with a sequence_id"),
        (request(parameters={"sequence_end": {"bool_param": True}}), Code.INVALID_ARGUMENT, "need a sequence_id"),
        (request(parameters={"sequence_id": {"string_param": ""}}), Code.INVALID_ARGUMENT, "with a sequence_id"),
        (request(parameters={"sequence_id": {"int64_param": 0}}), Code.INVALID_ARGUMENT, "with a sequence_id"),
        (request(parameters={"sequence_start": {"bool_param": False}}), Code.INVALID_ARGUMENT, "with a sequence_id"),
        (request(parameters={"sequence_id": {"double_param": 1}}), Code.INVALID_ARGUMENT, "not double_param"),
        (request(outputs=[{"name": "saliency"}]), Code.INVALID_ARGUMENT, "no attention"),
        (request(outputs=[{"name": "q"}]), Code.INVALID_ARGUMENT, "action, overlay, saliency, values"),
        (request(model_name="ecko"), Code.NOT_FOUND, "'echo'"),
        (request(model_version="2"), Code.NOT_FOUND, "version '2'"),
    ],
)
def test_typed_contents_work_and_mistakes_are_named(address, mistake, code, cause):
    with grpc.insecure_channel(address) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        got, details = refusal(infer, mistake)
        assert got == code and cause in details
        assert np.frombuffer(infer(request()).raw_output_contents[1], "<f4").tolist() == [9] * 4


@pytest.mark.parametrize("order", [1, -1])
def test_we_and_tritonclient_import_together(order):
    modules = ", ".join(["attnpolicy.serving.server", "tritonclient.grpc"][::order])
    assert subprocess.run([sys.executable, "-c", f"import {modules}"]).returncode == 0
