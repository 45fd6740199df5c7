"""Plain functions, and models on other makers' servers, as policies."""

import json
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from toys import Recorder, flat, noise, serving

from attnpolicy.envs import open_worlds
from attnpolicy.errors import AuthError, InputError, ServerError, UnavailableError
from attnpolicy.functions import FunctionPolicy
from attnpolicy.inference_messages import SERVICE, oip
from attnpolicy.rollout import Game, rollout
from attnpolicy.sources import open_policy

DICE = np.random.default_rng(0)
BRIGHTEST = "def act(frame):\n    return frame[..., 0].reshape(36, 3, 16).sum(axis=(0, 2)).argmax()\n"


def scores(policy):
    with open_worlds(policy.spec.env, 11) as worlds:
        return [s.score for steps in rollout(policy, worlds, map(Game, range(11))) for s in steps if s.last]


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write `mine.py` in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield (tmp_path / "mine.py").write_text
    sys.modules.pop("mine", None)


def test_a_function_in_the_current_folder_plays(module):
    module(BRIGHTEST)
    assert scores(open_policy("mine:act", "Cue-v0")) == [10] * 11


def test_a_function_is_played_and_tested_from_the_command_line(cli, tmp_path):
    (tmp_path / "my-agent.py").write_text(BRIGHTEST)
    name = f"{tmp_path / 'my-agent.py'}:act"
    assert "Mean score +10.00" in cli("play", name, "--env", "toys:Cue-v0")
    cli("test", name, "--env", "toys:Cue-v0", "--suite", "paper", "--threshold", 0.1, "--out", tmp_path)
    assert set(json.loads((tmp_path / "report.json").read_text())["conditions"][0]["returns"]) == {10}


def test_a_function_gets_its_own_copy_of_the_whole_frame_in_rgb():
    seen = []

    def spoil(frame):
        seen.append(frame.copy())
        frame[:] = 0
        return np.array([1])

    spoil.actions = ["left", "right"]
    frame, episode = noise(0, 300, 200), FunctionPolicy(spoil).episode()
    assert episode.act(frame).values.tolist() == [0, 1]
    episode.act(frame[..., ::-1], encoding="bgr")
    assert (np.array([frame, *seen]) == noise(0, 300, 200)).all()


def test_a_class_is_made_anew_for_each_episode():
    class Counter:
        count = 0

        def __call__(self, frame):
            self.count += 1
            return self.count

    policy = FunctionPolicy(Counter)
    first, second = policy.episode(), policy.episode()
    first.act(flat(0))
    assert [decision.action for decision in policy.act([first, second], [flat(0)] * 2)] == [2, 1]


@pytest.mark.parametrize(
    ("code", "name", "message"),
    [
        ("", "absent.inner:act", "no module 'absent.inner'"),
        ("", "absent.py:act", "no file absent.py"),
        ("import absent", "mine:act", r"ModuleNotFoundError at .*mine.py, line 1"),
        ("def act(", "mine:act", r"SyntaxError.*mine.py, line 1"),
        ("raise SystemExit(0)", "mine:act", "raised SystemExit"),
        (BRIGHTEST, "mine:akt", "Did you mean 'act'"),
        ("act = 3", "mine:act", "Name a function"),
        ("import json\ndef act(frame):\n    json.loads('')", "mine:act", r"JSONDecodeError at .*mine.py, line 3"),
        ("def act(): pass", "mine:act", "given a frame of shape .* raised TypeError"),
        *(
            (f"act = lambda frame: {bad}", "mine:act", "from 0 to 2")
            for bad in ("3", "-1", "1.0", "(1, None)", "frame")
        ),
    ],
)
def test_a_mistake_in_the_users_code_is_located(module, code, name, message):
    module(code)
    with pytest.raises(InputError, match=message):
        open_policy(name, "Cue-v0").episode().act(flat(0))


def test_a_file_hidden_by_a_library_of_its_name_is_pointed_out(module, tmp_path):
    (tmp_path / "random.py").write_text("def choice(frame): return 0")
    with pytest.raises(InputError, match="Rename the file"):
        open_policy("random:choice")


def thirds(pixels):
    """The brightness of each third of the newest frame, from [n, 12, 12, 2]."""
    return {"q": pixels[..., -1].reshape(-1, 12, 3, 4).mean(axis=(1, 3))}


@contextmanager
def foreign(answer=thirds, inputs=(("obs", "FP32", (-1, 12, 12, 2)),), largest=64, raw=True, token=None):
    """Serve one model, `cue`, over the protocol alone. Yield its address, and a record of what it was sent."""
    record = SimpleNamespace(requests=[], headers=[])

    def describe(request, context):
        if request.name != "cue":
            context.abort(grpc.StatusCode.NOT_FOUND, f"Model {request.name} not found")
        return oip.ModelMetadataResponse(inputs=[{"name": n, "datatype": d, "shape": s} for n, d, s in inputs])

    def infer(request, context):
        record.requests.append(request)
        pixels = np.frombuffer(request.raw_input_contents[0], "<f4").reshape(request.inputs[0].shape)
        if len(pixels) > largest:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The batch is too large")
        response = oip.ModelInferResponse(model_version="7")
        for name, array in answer(pixels).items():
            datatype = "FP32" if array.dtype == np.float32 else "INT64"
            tensor = response.outputs.add(name=name, datatype=datatype, shape=array.shape)
            if raw:
                response.raw_output_contents.append(array.tobytes())
            else:
                getattr(tensor.contents, f"{datatype.lower()}_contents").extend(array.ravel().tolist())
        return response

    class Handler(grpc.GenericRpcHandler):
        def service(self, details):
            record.headers.append(given := dict(details.invocation_metadata).get("authorization"))
            if token and given != f"Bearer {token}":
                return grpc.unary_unary_rpc_method_handler(lambda _, c: c.abort(grpc.StatusCode.UNAUTHENTICATED, "No"))
            for name, call in (("ModelMetadata", describe), ("ModelInfer", infer)):
                if details.method == f"/{SERVICE.full_name}/{name}":
                    read = getattr(oip, f"{name}Request").FromString
                    return grpc.unary_unary_rpc_method_handler(call, read, lambda message: message.SerializeToString())

    server = grpc.server(ThreadPoolExecutor(1), [Handler()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}/cue", record
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(
    ("server", "options", "rows"),
    [
        ({}, "", 8),
        ({"raw": False, "largest": 4}, "", 1),
        ({"inputs": [("obs", "FP32", (1, 12, 12, 2))], "largest": 1}, "", 1),
        ({"inputs": []}, "&input=obs&datatype=FP32&input-shape=1,12,12,2", 8),
        ({"answer": lambda x: {"action": thirds(x)["q"].argmax(axis=1)}, "raw": False}, "", 8),
        ({"answer": lambda x: {"critic": x.mean(axis=(1, 2, 3))} | thirds(x)}, "&values=q", 8),
        ({"answer": lambda x: {"q": thirds(x)["q"] - thirds(x)["q"].mean()}}, "", 1),  # its rows are not kept apart
    ],
)
def test_a_model_on_another_server_plays_in_batches_where_it_can(server, options, rows):
    with foreign(**server) as (url, record), open_policy(f"{url}?pixel-range=1{options}", "Cue-v0") as policy:
        record.requests.clear()
        assert scores(policy) == [10] * 11
        assert max(request.inputs[0].shape[0] for request in record.requests) == rows
        assert {request.model_version for request in record.requests} == {"7"}


def test_another_servers_model_is_tested_from_the_command_line(cli, tmp_path):
    with foreign() as (url, _):
        assert "pixel-range=255 after a ?" in cli("play", url, "--env", "toys:Cue-v0", status=2)
        cli(
            "test",
            f"{url}?pixel-range=1",
            "--env",
            "toys:Cue-v0",
            "--suite",
            "paper",
            "--threshold",
            0.1,
            "--out",
            tmp_path,
        )
    assert set(json.loads((tmp_path / "report.json").read_text())["conditions"][0]["returns"]) == {10}


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"inputs": []}, "does not describe the inputs"),
        ({"inputs": [("obs", "FP32", (-1, -1, -1, 2))]}, "input-shape="),
        ({"inputs": [("obs", "BYTES", (1,))]}, "is BYTES"),
        ({"inputs": [("obs", "FP32", (-1, 12, 12, 2)), ("h", "FP32", (-1, 8))]}, "must be stateless"),
        ({"answer": lambda x: thirds(x) | {"critic": x.mean(axis=(1, 2, 3))}}, "several outputs: q, critic"),
        (
            {"answer": lambda x: {"q": DICE.random((1, 3), np.float32)}},
            "different answers",
        ),
        ({"answer": lambda x: {"action": np.array([3])}}, "no choice among 3 actions"),
        ({"answer": lambda x: {"q": thirds(x)["q"] * np.nan}}, "no choice among 3 actions"),
        ({"answer": lambda x: {"q": thirds(x)["q"][:, :2]}}, "has 2 actions, and Cue-v0 has 3"),
    ],
)
def test_what_a_server_does_not_show_is_asked_for(server, message):
    with foreign(**server) as (url, _), pytest.raises(InputError, match=message):
        open_policy(f"{url}?pixel-range=1", "Cue-v0")


def test_a_missing_model_and_a_lost_server_are_typed_errors():
    with foreign() as (url, _):
        with pytest.raises(ServerError, match="Model cues not found"):
            open_policy(f"{url}s")
        with pytest.raises(InputError, match="Name one"):
            open_policy(url.removesuffix("/cue"))
        policy = open_policy(f"{url}?pixel-range=1")
    with policy, pytest.raises(UnavailableError):
        policy.episode().act(flat(0))


def test_our_token_goes_to_our_servers_only(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNPOLICY_TOKEN", "ours")
    with serving({"cue": Recorder()}) as address, open_policy(f"grpc://{address}") as policy:
        assert policy.spec.attention
    with foreign() as (url, record), pytest.raises(InputError, match="pixel-range"):
        open_policy(url)
    assert set(record.headers) == {None}
    (tmp_path / "token").write_text("theirs\n")
    with foreign(token="theirs") as (url, record):
        with pytest.raises(AuthError, match="token-file=PATH"):
            open_policy(url)
        open_policy(f"{url}?pixel-range=1&token-file={tmp_path / 'token'}").close()
    assert set(record.headers) == {None, "Bearer theirs"}


def test_a_function_that_keeps_frames_is_refused_but_not_one_that_logs_them_or_reuses_a_buffer():
    stack, log, buffer, rng = deque(maxlen=2), [], np.zeros((20, 30, 3), np.uint8), np.random.default_rng(0)

    def stacking(frame):
        stack.append(frame)
        return int(stack[0].mean() < frame.mean())

    def harmless(frame):
        log.append(frame)
        buffer[:] = frame
        return int(rng.integers(2))

    def play(function, count):
        policy = FunctionPolicy(function)
        episodes = [policy.episode() for _ in range(count)]
        return [policy.act(episodes, [flat(level + at) for at in range(count)])[0].action for level in range(60)]

    assert play(stacking, 1) == [0] + [1] * 59 and set(play(harmless, 2)) == {0, 1}
    with pytest.raises(InputError, match="keeps earlier frames"):
        play(stacking, 2)
