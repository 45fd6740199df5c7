"""The Play stream, as a client that knows only the .proto sees it."""

import gc
import time
from io import BytesIO

import cv2
import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image
from serving_toys import Code, Echo, eventually, refusal, rgb, slow_echo, stream, write_counter
from toys import Recorder, flat, noise, serving

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.model import OnnxModel
from attnpolicy.serving import messages, models
from attnpolicy.serving.episodes import Held
from attnpolicy.serving.realtime import Inbox, Work


@pytest.fixture(scope="module")
def address():
    with serving({"echo": Echo(), "cue": Recorder()}) as address:
        yield address


def test_interleaved_clients_keep_their_own_stacks_until_they_start_again(address):
    with stream(address) as one, stream(address) as two:
        for level in (1, 2, 3):
            first, second = one(rgb(flat(level)), model="echo"), two(rgb(flat(10 * level)), model="echo")
        assert (first[0].values, second[0].values) == ([1, 1, 2, 3], [10, 10, 20, 30])
        assert one(rgb(flat(4), start=True))[0].values == [4, 4, 4, 4]
        assert two(rgb(flat(40)))[0].values == [10, 20, 30, 40]


def test_a_recurrent_counter_counts_for_each_client_and_moves_with_its_state(tmp_path):
    with serving({"n": OnnxModel(write_counter(tmp_path / "n.onnx"))}) as address:
        with stream(address) as one, stream(address) as two:
            counts = [ask(rgb(flat(0)))[0].values[0] for ask in (one, two, one, one, two)]
            assert counts == [1, 1, 2, 3, 2]
            assert one(rgb(flat(0), start=True))[0].values[0] == 1
            [last] = two(rgb(flat(0), step={"reward": 5}))
        with stream(address) as moved:
            assert moved(rgb(flat(7), step={"state": last.state}), model_version=last.model_version)[0].values == [
                4,
                5,
                7,
            ]
            assert "8 bytes" in refusal(moved, rgb(flat(7), step={"state": b"1"}))[1]


def packed(image, suffix):
    encoding = pb.ENCODING_PNG if suffix == ".png" else pb.ENCODING_JPEG
    return pb.Step(frame=pb.Frame(encoding=encoding, data=cv2.imencode(suffix, image)[1].tobytes()))


@pytest.mark.parametrize(
    "step",
    [
        rgb(flat((255, 0, 0))),
        rgb(flat((0, 0, 255)), encoding=pb.ENCODING_BGR),
        rgb(np.full((5, 7, 4), (255, 0, 0, 9), np.uint8), encoding=pb.ENCODING_RGBA),
        rgb(np.full((5, 7, 4), (0, 0, 255, 9), np.uint8), encoding=pb.ENCODING_BGRA),
        rgb(flat(76)[..., 0], encoding=pb.ENCODING_GREY),
        packed(flat((0, 0, 255)), ".png"),
        packed(np.full((5, 7), 76 * 257, np.uint16), ".png"),
        packed(flat((0, 0, 255), 2160, 3840), ".jpg"),
    ],
)
def test_pure_red_is_grey_76_in_every_encoding(address, step):
    with stream(address) as ask:
        assert ask(step, model="echo")[0].values == [76] * 4


def test_a_reply_names_its_frame_episode_version_and_time(address):
    with stream(address) as ask:
        steps = [rgb(flat(1), episode=episode, step={"frame_id": 2**60 + episode}) for episode in (7, 3)]
        response = next(ask(*steps, model="echo", wait=False))
    named = [(d.episode, d.frame_id - 2**60, d.model_version, d.outcome) for d in response.decisions]
    assert named == [(7, 7, "1", pb.OUTCOME_FRESH), (3, 3, "1", pb.OUTCOME_FRESH)] and response.server_ms > 0


@pytest.mark.parametrize("real_time", [False, True])
def test_waiting_frames_are_all_answered_unless_the_stream_is_real_time(real_time):
    model = slow_echo()
    with serving({"echo": model}) as address, stream(address) as ask:
        model.stall()
        responses = ask(rgb(flat(1), step={"frame_id": 1}), real_time=real_time, wait=False)
        assert model.running.wait(30)
        for level, episode in ((2, 0), (3, 1), (4, 0), (5, 0)):
            ask(rgb(flat(level), episode=episode, start=level == 2, step={"frame_id": level}), wait=False)
        time.sleep(1)  # for all to arrive while the model is busy
        model.go.set()
        decisions = [next(responses).decisions[0] for _ in range(5)]
        dropped = address.metric("attnpolicy_steps_total", {"model": "echo", "outcome": "dropped"})
    assert [decision.frame_id for decision in decisions] == [1, 2, 3, 4, 5]
    stale = [d.frame_id for d in decisions if d.outcome == pb.OUTCOME_DROPPED and not d.HasField("action")]
    assert (stale, dropped, decisions[-1].values) == (([2, 4], 2, [5] * 4) if real_time else ([], 0, [2, 2, 4, 5]))


def test_an_answer_past_its_deadline_has_no_action():
    with serving({"echo": slow_echo()}) as address, stream(address) as ask:
        [late] = ask(rgb(flat(1)), deadline_ms=1)
        assert late.outcome == pb.OUTCOME_LATE and not late.HasField("action") and not late.values
        assert ask(rgb(flat(2)), deadline_ms=60_000)[0].values == [1, 1, 1, 2]


def test_episodes_finish_on_their_version_and_then_it_is_freed(monkeypatch):
    monkeypatch.setattr(models, "LINGER_SECONDS", 0)
    with serving({"echo": Echo("old")}) as address, stream(address) as ask:
        served = address.models["echo"]
        ask(rgb(flat(1)))
        served.swap(Echo("new", height=20))
        old, new = ask(rgb(flat(2)), rgb(flat(9), episode=1))
        assert (old.model_version, old.values, new.model_version) == ("old", [1, 1, 1, 2], "new")
        assert ask(rgb(flat(3), episode=2, step={"model_version": "old"}))[0].model_version == "old"
        ask(finished=[0, 2])
        eventually(lambda: list(served.versions) == ["new"])
        assert address.metric("attnpolicy_episodes") == 1


@pytest.mark.parametrize("ending", ["mistake", "real-time mistake", "idle"])
def test_a_refused_stream_frees_what_it_held_without_the_cycle_collector(ending):
    def held():
        return sum(type(each) in (Work, Held, Inbox) for each in gc.get_objects())

    gc.collect()
    before = held()
    gc.disable()
    try:
        with (
            serving({"echo": Echo()}, idle_seconds=0.5 if ending == "idle" else 600) as address,
            stream(address) as ask,
        ):
            ask(rgb(flat(1)), real_time=ending == "real-time mistake")
            eventually(lambda: ending != "idle" or address.metric("attnpolicy_streams") == 0)
            refusal(ask, rgb(flat(1), height=1))
            eventually(lambda: held() <= before, 10)
    finally:
        gc.enable()


def test_a_small_file_cannot_stand_for_too_many_pixels(address, monkeypatch):
    huge = BytesIO()
    Image.new("1", (9000, 9000)).save(huge, "PNG")
    with stream(address) as ask:
        code, details = refusal(ask, rgb(flat(1), encoding=pb.ENCODING_PNG, data=huge.getvalue()), model="echo")
    assert code == Code.INVALID_ARGUMENT and "16,777,216 pixels" in details
    monkeypatch.setattr(messages, "MAX_MAP_BYTES", 1000)
    with stream(address) as ask:
        steps = [rgb(flat(1), pb.SALIENCY_ATTENTION, episode) for episode in (0, 1)]
        assert refusal(ask, *steps, model="cue")[0] == Code.RESOURCE_EXHAUSTED


@pytest.mark.parametrize("real_time", [False, True])
def test_the_server_stops_reading_from_a_client_that_does_not_read_and_then_frees_its_place(real_time):
    sent = []

    def requests():
        step = rgb(flat(1, 100, 100), pb.SALIENCY_ATTENTION)
        while len(sent) < 20_000:
            sent.append(1)
            yield pb.PlayRequest(steps=[step], real_time=real_time).SerializeToString()

    with serving({"cue": Recorder()}, idle_seconds=1) as address, grpc.insecure_channel(address) as channel:
        call = channel.stream_stream("/attnpolicy.v1.PolicyService/Play")(requests())
        eventually(lambda: address.metric("attnpolicy_episodes") == 1)
        eventually(lambda: address.metric("attnpolicy_streams") == address.metric("attnpolicy_episodes") == 0)
        assert len(sent) < 10_000
        call.cancel()


def test_a_raw_1080p_frame_gets_an_action_and_a_map_of_its_own_size(address):
    frame = flat(0, 1080, 1920)
    frame[100:400, 1400:1800] = 250
    with stream(address) as ask:
        [decision] = ask(rgb(frame, pb.SALIENCY_ATTENTION), model="cue")
    seen = np.frombuffer(decision.saliency.pixels, np.uint8).reshape(decision.saliency.height, decision.saliency.width)
    assert decision.action == 2 and seen.shape == (1080, 1920)
    assert seen[250, 1600] == 250 and seen[800, 300] == 0


HALF_A_PNG = packed(noise(0), ".png").frame.data[:2000]
MISTAKES = [
    ([rgb(flat(1), height=21)], {}, Code.INVALID_ARGUMENT, "1890 bytes of uint8, but this is 1800"),
    ([rgb(flat(1).astype(np.float32))], {}, Code.INVALID_ARGUMENT, "float32"),
    ([rgb(flat(1)[..., 0])], {}, Code.INVALID_ARGUMENT, "grey"),
    ([rgb(flat(1), width=0)], {}, Code.INVALID_ARGUMENT, "width 0"),
    ([rgb(flat(1, 1, 9000))], {}, Code.INVALID_ARGUMENT, "8192"),
    ([rgb(flat(1), encoding=0)], {}, Code.INVALID_ARGUMENT, "set ENCODING_RGB"),
    ([rgb(flat(1), encoding=pb.ENCODING_PREPARED)], {}, Code.INVALID_ARGUMENT, "[1, 12, 12]"),
    ([rgb(flat(1), saliency=9)], {}, Code.INVALID_ARGUMENT, "no saliency 9"),
    ([rgb(flat(1), encoding=pb.ENCODING_JPEG)], {}, Code.INVALID_ARGUMENT, "not a JPEG"),
    ([rgb(flat(1), encoding=pb.ENCODING_PNG, data=HALF_A_PNG)], {}, Code.INVALID_ARGUMENT, "complete"),
    ([rgb(flat(1), step={"reward": float("nan")})], {}, Code.INVALID_ARGUMENT, "finite"),
    ([rgb(flat(1))], {"deadline_ms": -1}, Code.INVALID_ARGUMENT, "deadline"),
    ([rgb(flat(1), step={"model_version": "0", "only_newest": True})], {}, Code.ABORTED, "newest"),
    ([rgb(flat(1))] * 2, {}, Code.INVALID_ARGUMENT, "same `episode`"),
    ([], {}, Code.INVALID_ARGUMENT, "no steps"),
    ([], {"raw": b"\xff\xff\xff"}, Code.INVALID_ARGUMENT, "not a message"),
    ([rgb(flat(1))], {"model": ""}, Code.INVALID_ARGUMENT, "Name one of: echo, cue"),
    ([rgb(flat(1))], {"model": "ecko"}, Code.NOT_FOUND, "Did you mean 'echo'"),
    ([rgb(flat(1))], {"model_version": "0"}, Code.FAILED_PRECONDITION, "version 1"),
    ([rgb(flat(1), pb.SALIENCY_ATTENTION)], {}, Code.FAILED_PRECONDITION, "no attention"),
    ([rgb(flat(255))], {}, Code.INTERNAL, "server's log"),
]


@pytest.mark.parametrize(("steps", "fields", "code", "cause"), MISTAKES, ids=[mistake[3] for mistake in MISTAKES])
def test_a_mistake_gets_its_status_and_disturbs_nobody(address, steps, fields, code, cause):
    with stream(address) as good, stream(address) as bad:
        good(rgb(flat(1)), model="echo")
        got, details = refusal(bad, *steps, **{"model": "echo"} | fields)
        assert got == code and cause in details and "secret" not in details
        assert good(rgb(flat(2)))[0].values == [1, 1, 1, 2]


def test_too_large_a_message_is_refused(address):
    with stream(address) as ask:
        assert refusal(ask, rgb(flat(1, 5000, 5000)), model="echo")[0] == Code.RESOURCE_EXHAUSTED


def test_clients_that_wait_together_share_a_batch_and_only_the_faulty_one_fails():
    model = slow_echo()
    with serving({"echo": model}) as address, stream(address) as a, stream(address) as b, stream(address) as c:
        for ask in (a, b, c):
            ask(rgb(flat(1)))
        model.stall()
        first = a(rgb(flat(2)), wait=False)
        assert model.running.wait(30)
        second, third = b(rgb(flat(3)), wait=False), c(rgb(flat(255)), wait=False)
        time.sleep(1)  # for both to arrive while the model is busy
        model.go.set()
        assert next(first).decisions[0].values[-1] == 2 and next(second).decisions[0].values[-1] == 3
        assert third.code() == Code.INTERNAL
    assert [len(batch) for batch in model.batches[3:5]] == [1, 2]


def test_a_full_server_refuses_streams_and_still_answers_health_checks():
    with serving({"echo": Echo()}, streams=1) as address, stream(address) as first:
        first(rgb(flat(1)))
        with stream(address) as second, grpc.insecure_channel(address) as channel:
            assert refusal(second, rgb(flat(1)))[0] == Code.RESOURCE_EXHAUSTED
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert answer.status == answer.SERVING
        assert first(rgb(flat(2)))[0].values == [1, 1, 1, 2]


def test_a_quiet_stream_survives_its_keepalives(address):
    """gRPC's default throws a client off at its third ping within five minutes, whatever their spacing."""
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with stream(address, options) as ask:
        ask(rgb(flat(1)), model="echo")
        time.sleep(5)
        assert ask(rgb(flat(2)))[0].values == [1, 1, 1, 2]


def test_a_step_after_idle_expiry_is_told_to_start_again():
    with serving({"echo": Echo()}, idle_seconds=0.3) as address, stream(address) as ask:
        ask(rgb(flat(1)))
        eventually(lambda: address.metric("attnpolicy_streams") == 0)
        code, details = refusal(ask, rgb(flat(1)))
    assert code == Code.DEADLINE_EXCEEDED and "new stream" in details
