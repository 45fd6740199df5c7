"""Models whose answers show what the server did, and a client that knows only the .proto."""

import time
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event, Thread

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc as triton
from toys import CUE_SPEC, Recorder
from tritonclient.utils import np_to_triton_dtype

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.model import Outputs
from attnpolicy.spec import METADATA_KEY

Code = grpc.StatusCode


class Echo(Recorder):
    """Its four values are the stack's four grey levels. White makes it fail. Clearing `go` stalls it."""

    def __init__(self, version="1", seconds=0, **frames):
        spec = CUE_SPEC.changed(actions=tuple("abcd"), attention=False, frames=CUE_SPEC.frames.changed(**frames))
        super().__init__(spec, version)
        self.seconds, self.running, self.go = seconds, Event(), Event()
        self.go.set()

    def run(self, observations, attention=False, carried=None):
        self.batches.append(observations)
        self.running.set()
        time.sleep(self.seconds)
        self.go.wait()
        if (observations == 255).any():
            raise RuntimeError("a secret")
        return Outputs(observations[:, :, 0, 0].astype(np.float32), None)

    def stall(self):
        self.go.clear()
        self.running.clear()


def slow_echo():
    """Slow enough that the server runs it off the event loop, and so goes on reading while it stalls."""
    return Echo(seconds=0.01)


def write_counter(path, step=1):
    """A recurrent policy. Its values are the frames so far times `step`, the rewards so far, and the newest level."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        counter (uint8[B, 4, 12, 12] observation, float[B, 2] state, float[B] reward)
            => (float[B, 3] values, float[B, 2] next_state)
        <float[2] count = {{{step}, 0}}, float[2] earn = {{0, 1}}, int64[1] one = {{1}}, int64[1] last = {{575}}> {{
            column = Unsqueeze (reward, one)
            earned = Mul (column, earn)
            counted = Add (state, count)
            next_state = Add (counted, earned)
            pixels = Cast <to = 1> (observation)
            flat = Flatten (pixels)
            level = Gather <axis = 1> (flat, last)
            values = Concat <axis = 1> (next_state, level)
        }}""")
    onnx.helper.set_model_props(
        model, {METADATA_KEY: CUE_SPEC.changed(attention=False, state_size=2).model_dump_json()}
    )
    onnx.save(model, path)
    return path


def rgb(frame, saliency=0, episode=0, start=False, step=None, **changes):
    fields = {"encoding": pb.ENCODING_RGB, "height": len(frame), "width": frame.shape[1], "data": frame.tobytes()}
    return pb.Step(frame=pb.Frame(**fields | changes), saliency=saliency, episode=episode, start=start, **step or {})


@contextmanager
def stream(address, options=()):
    """Yields a function from steps, or bytes, to decisions."""
    requests = SimpleQueue()
    with grpc.insecure_channel(address, [*options, ("grpc.use_local_subchannel_pool", 1)]) as channel:
        play = channel.stream_stream("/attnpolicy.v1.PolicyService/Play", None, pb.PlayResponse.FromString)
        responses = play(iter(requests.get, None), timeout=100)

        def ask(*steps, raw=None, wait=True, **fields):
            requests.put(raw or pb.PlayRequest(steps=steps, **fields).SerializeToString())
            return next(responses).decisions if wait else responses

        yield ask
        requests.put(None)


def tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def refusal(ask, *steps, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        ask(*steps, **fields)
    return caught.value.code(), caught.value.details()


def eventually(condition, seconds=60):
    due = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < due, "it never happened"
        time.sleep(0.02)
    return result


@contextmanager
def watched(server):
    """Yield a started `serve` command once it is ready, with its `address` and the `lines` that it has printed."""
    with server:
        server.lines = lines = []
        reader = Thread(target=lambda: [lines.append(line) for line in server.stdout])
        reader.start()
        try:
            server.said = lambda text: eventually(lambda: next((line for line in lines if text in line), None))
            server.address = server.said("Serving ").split("//")[1].strip()
            yield server
        finally:
            server.kill()
            reader.join()
    assert "Traceback" not in "".join(lines), "".join(lines)


def port_of(address):
    return int(address.rpartition(":")[2])
