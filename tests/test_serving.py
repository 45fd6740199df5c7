import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from threading import Event

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st
from toys import CUE_SPEC, Recorder, flat, noise, serving

import attnpolicy
from attnpolicy import InputError, ServerError
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.local import LocalPolicy
from attnpolicy.model import Outputs
from attnpolicy.serving.server import resolve

Code = grpc.StatusCode


class Echo(Recorder):
    """Its four values are the stack's four grey levels. White makes it fail."""

    def __init__(self):
        super().__init__(CUE_SPEC.changed(actions=tuple("abcd"), attention=False))
        self.running, self.go = Event(), Event()
        self.go.set()

    def run(self, observations, attention=False):
        self.batches.append(observations)
        self.running.set()
        self.go.wait()
        if (observations == 255).any():
            raise RuntimeError("a secret")
        return Outputs(observations[:, :, 0, 0].astype(np.float32), None)


def rgb(frame, saliency=0, episode=0, start=False, **changes):
    fields = {"encoding": pb.ENCODING_RGB, "height": len(frame), "width": frame.shape[1], "data": frame.tobytes()}
    return pb.Step(frame=pb.Frame(**fields | changes), saliency=saliency, episode=episode, start=start)


@contextmanager
def stream(address, options=()):
    """A client that knows only the .proto. Yields a function from steps, or bytes, to decisions."""
    requests = SimpleQueue()
    with grpc.insecure_channel(address, options) as channel:
        play = channel.stream_stream("/attnpolicy.v1.PolicyService/Play", None, pb.PlayResponse.FromString)
        responses = play(iter(requests.get, None), timeout=60)

        def ask(*steps, raw=None, wait=True, **fields):
            requests.put(raw or pb.PlayRequest(steps=steps, **fields).SerializeToString())
            return next(responses).decisions if wait else responses

        yield ask
        requests.put(None)


def refusal(ask, *steps, **fields):
    with pytest.raises(grpc.RpcError) as caught:
        ask(*steps, **fields)
    return caught.value.code(), caught.value.details()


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


@given(st.lists(st.tuples(st.sets(st.integers(0, 4)), st.sampled_from([None, 0, 1, 2]), st.booleans()), max_size=15))
def test_any_interleaving_gives_the_local_policys_answers(address, calls):
    with attnpolicy.connect(f"grpc://{address}/echo") as remote:
        results = []
        for policy in (remote, LocalPolicy("", Echo())):
            episodes, values = [policy.episode() for _ in range(5)], []
            for turn, (chosen, replaced, closed) in enumerate(calls):
                if replaced is not None:
                    if closed:
                        episodes[replaced].close()
                    episodes[replaced] = policy.episode()
                decisions = policy.act([episodes[at] for at in chosen], [flat(5 * turn + at) for at in chosen])
                values += [decision.values.tolist() for decision in decisions]
            results.append(values)
    assert results[0] == results[1]


def test_a_raw_1080p_frame_gets_an_action_and_a_map_of_its_own_size(address):
    frame = flat(0, 1080, 1920)
    frame[100:400, 1400:1800] = 250
    with stream(address) as ask:
        [decision] = ask(rgb(frame, pb.SALIENCY_ATTENTION), model="cue")
    seen = np.frombuffer(decision.saliency.pixels, np.uint8).reshape(decision.saliency.height, decision.saliency.width)
    assert decision.action == 2 and seen.shape == (1080, 1920)
    assert seen[250, 1600] == 250 and seen[800, 300] == 0


MISTAKES = [
    ([rgb(flat(1), height=21)], {}, Code.INVALID_ARGUMENT, "1890 bytes of uint8, but this is 1800"),
    ([rgb(flat(1).astype(np.float32))], {}, Code.INVALID_ARGUMENT, "float32"),
    ([rgb(flat(1)[..., 0])], {}, Code.INVALID_ARGUMENT, "grey"),
    ([rgb(flat(1), width=0)], {}, Code.INVALID_ARGUMENT, "width 0"),
    ([rgb(flat(1, 1, 9000))], {}, Code.INVALID_ARGUMENT, "8192"),
    ([rgb(flat(1), encoding=0)], {}, Code.INVALID_ARGUMENT, "set ENCODING_RGB"),
    ([rgb(flat(1), encoding=pb.ENCODING_PREPARED)], {}, Code.INVALID_ARGUMENT, "[1, 12, 12]"),
    ([rgb(flat(1), saliency=9)], {}, Code.INVALID_ARGUMENT, "no saliency 9"),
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
    model = Echo()
    with serving({"echo": model}) as address, stream(address) as a, stream(address) as b, stream(address) as c:
        for ask in (a, b, c):
            ask(rgb(flat(1)))
        model.go.clear()
        model.running.clear()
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


def test_episodes_are_limited_and_finished_ones_make_room():
    with serving({"echo": Echo()}, episodes=3) as address, attnpolicy.connect(address) as policy:
        for level in range(10):
            with policy.episode() as episode:
                assert episode.act(flat(level)).values.tolist() == [level] * 4
        with pytest.raises(ServerError, match="at most 3 episodes") as caught:
            policy.act([policy.episode() for _ in range(4)], [flat(0)] * 4)
        assert caught.value.code == "RESOURCE_EXHAUSTED"
        assert len(policy.act([policy.episode() for _ in range(3)], [flat(0)] * 3)) == 3


def test_an_idle_stream_expires_and_our_client_carries_its_episode_on():
    with serving({"echo": Echo()}, idle_seconds=0.5) as address, stream(address) as ask:
        with attnpolicy.connect(address) as policy, policy.episode() as episode:
            episode.act(flat(1))
            assert policy._stream.ended.wait(30)
            assert episode.act(flat(2)).values.tolist() == [1, 1, 1, 2]
        time.sleep(0.5)
        code, details = refusal(ask, rgb(flat(1)))
    assert code == Code.DEADLINE_EXCEEDED and "new stream" in details


def test_a_quiet_stream_survives_its_keepalives(address):
    """gRPC's default throws a client off at its third ping within five minutes, whatever their spacing."""
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    with stream(address, options) as ask:
        ask(rgb(flat(1)), model="echo")
        time.sleep(5)
        assert ask(rgb(flat(2)))[0].values == [1, 1, 1, 2]


def test_a_stalled_server_times_out_and_its_late_answer_is_never_used():
    model = Echo()
    with serving({"echo": model}) as address, attnpolicy.connect(address, timeout=2) as policy:
        episode = policy.episode()
        episode.act(flat(1))
        model.go.clear()
        with pytest.raises(ServerError, match="DEADLINE_EXCEEDED: no answer in 2 s"):
            episode.act(flat(2))
        model.go.set()
        assert episode.act(flat(3)).values.tolist() == [1, 1, 1, 3]


def test_an_episode_never_goes_on_with_other_weights():
    with serving({"echo": Echo()}) as address:
        policy = attnpolicy.connect(address)
        episode = policy.episode()
        episode.act(flat(1))
    port = int(address.rpartition(":")[2])
    with serving({"echo": Echo()}, port, version="2"), policy, pytest.raises(ServerError, match="now version 2"):
        episode.act(flat(2))


def test_threads_can_share_one_connection(address):
    def last_stack(level):
        with policy.episode() as episode:
            return [episode.act(flat(level + step)).values.tolist() for step in range(20)][-1]

    with attnpolicy.connect(address, model="echo") as policy, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(last_stack, [0, 50, 100, 150])) == [list(range(n + 16, n + 20)) for n in (0, 50, 100, 150)]


def test_connect_explains_itself(address):
    with pytest.raises(ServerError, match="Did you mean 'cue'") as caught:
        attnpolicy.connect(f"grpc://{address}/cuee")
    assert caught.value.code == "NOT_FOUND"
    with pytest.raises(InputError, match="HOST:PORT"):
        attnpolicy.connect("127.0.0.1")
    with serving({"echo": Echo()}) as stopped:
        pass
    with pytest.raises(ServerError, match="Is `attnpolicy serve` running"):
        attnpolicy.connect(stopped)


def test_forked_workers_finish_after_the_parent_used_grpc(address):
    script = f"""
import multiprocessing, numpy, attnpolicy
def work(level):
    with attnpolicy.connect("{address}/echo") as policy:
        return int(policy.episode().act(numpy.full((8, 8, 3), level, numpy.uint8)).values[0])
work(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(work, [1, 2, 3]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert done.stdout == "[1, 2, 3]\n", done.stderr


def test_only_loopback_is_allowed_without_the_flag():
    assert resolve("localhost:5", insecure=False) == ("127.0.0.1", 5)
    assert resolve("0.0.0.0:5", insecure=True) == ("0.0.0.0", 5)  # resolving binds nothing
    with pytest.raises(InputError, match="--insecure"):
        resolve("0.0.0.0:5", insecure=False)


def test_the_command_serves_rests_keeps_its_port_and_stops(start, cli, cue_file):
    with start("serve", "pong", cue_file, "--listen", "127.0.0.1:0") as server:
        try:
            line = server.stdout.readline()
            assert line.startswith("Serving pong, cue at grpc://127.0.0.1:")
            address = line.split("//")[1].strip()
            assert "in use" in cli("serve", "pong", "--listen", address, status=2)
            local = attnpolicy.load("pong").episode()
            with attnpolicy.connect(f"{address}/pong") as policy, policy.episode() as remote:
                ours, theirs = (episode.act(noise(0), saliency="attention") for episode in (local, remote))
                assert np.array_equal(ours.values, theirs.values) and np.array_equal(ours.saliency, theirs.saliency)
                if sys.platform == "linux":  # a spinning thread would take all of the 200 ticks that pass

                    def ticks():
                        return sum(map(int, Path(f"/proc/{server.pid}/stat").read_text().split()[13:15]))

                    before = ticks()
                    for _ in range(20):
                        remote.act(noise(0))
                        time.sleep(0.1)
                    assert ticks() - before < 50
                server.send_signal(signal.SIGTERM)
                assert server.communicate(timeout=30) == ("", None) and server.returncode == 0
        finally:
            server.kill()
    assert "both be served as 'pong'" in cli("serve", "pong", "pong", "--listen", "127.0.0.1:0", status=2)
