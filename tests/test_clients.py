"""The blocking and asyncio clients."""

import asyncio
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from serving_toys import Code, Echo, eventually, port_of, slow_echo, write_counter
from toys import Recorder, flat, run_async, serving

import attnpolicy
from attnpolicy import InputError, ServerError
from attnpolicy.model import OnnxModel
from attnpolicy.serving.service import PolicyService


@pytest.fixture(scope="module")
def address():
    with serving({"echo": Echo(), "cue": Recorder()}) as address:
        yield address


class Awaited:
    """The asyncio client behind the blocking interface, so that one test covers both."""

    def __init__(self, *arguments, **keywords):
        self.policy = run_async(attnpolicy.connect_async(*arguments, **keywords))
        self.episode = self.policy.episode

    def act(self, *arguments, **keywords):
        return run_async(self.policy.act(*arguments, **keywords))

    def __enter__(self):
        return self

    def __exit__(self, *error):
        run_async(self.policy.close())


@pytest.fixture(params=[attnpolicy.connect, Awaited], ids=["blocking", "asyncio"])
def connect(request):
    return request.param


def test_any_history_gives_the_local_policys_answers(connect, tmp_path):
    models = [OnnxModel(write_counter(tmp_path / f"{step}.onnx", step)) for step in (1, 100)]
    local = {policy.version: policy for policy in map(attnpolicy.load, tmp_path.glob("*.onnx"))}

    class Fleet(RuleBasedStateMachine):
        """Interleaved episodes of a recurrent policy, through reloads, restarts, restarts of episodes and mistakes."""

        def __init__(self):
            super().__init__()
            self.server, self.client, self.newest, self.level = ExitStack(), ExitStack(), 0, 0
            self.address = self.server.enter_context(serving({"n": models[0]}))
            self.policy = self.client.enter_context(connect(self.address))
            self.remote, self.twins = [self.policy.episode() for _ in range(12)], {}

        @rule(chosen=st.sets(st.integers(0, 11)), reward=st.integers(-3, 3))
        def step(self, chosen, reward):
            self.level = (self.level + 12) % 240
            frames = [flat(self.level + at) for at in chosen]
            decisions = self.policy.act([self.remote[at] for at in chosen], frames, reward=reward)
            for at, frame, got in zip(chosen, frames, decisions, strict=True):
                twin = self.twins.setdefault(at, local[models[self.newest].version].episode())
                want = twin.act(frame, reward=reward)
                assert (got.action, got.version, got.frame_id) == (want.action, want.version, want.frame_id)
                assert np.array_equal(got.values, want.values)

        @rule(at=st.integers(0, 11), closed=st.booleans())
        def start_again(self, at, closed):
            if closed:
                self.remote[at].close()
            self.remote[at] = self.policy.episode()
            self.twins.pop(at, None)

        @rule(at=st.integers(0, 11))
        def bad_frame(self, at):
            with pytest.raises(InputError, match="channels-first"):
                self.policy.act(self.remote, [flat(9).T if n == at else flat(9) for n in range(12)])

        @rule()
        def reload(self):
            self.newest = 1 - self.newest
            self.address.models["n"].swap(models[self.newest])

        @rule()
        def restart(self):
            self.server.close()
            self.address = self.server.enter_context(serving({"n": models[1 - self.newest]}, port_of(self.address)))
            self.address.models["n"].swap(models[self.newest])

        def teardown(self):
            self.client.close()
            self.server.close()

    run_state_machine_as_test(Fleet, settings=settings(max_examples=12, stateful_step_count=25))


def test_an_episode_goes_on_at_a_replica_that_has_its_version(connect):
    with ExitStack() as first, serving({"echo": Echo("other")}) as wrong, serving({"echo": Echo()}) as right:
        with connect([first.enter_context(serving({"echo": Echo()})), wrong, right]) as policy:
            episode = policy.episode()
            policy.act([episode], [flat(1)])
            policy.act([episode], [flat(2)])
            first.close()
            assert policy.act([episode], [flat(3)])[0].values.tolist() == [1, 1, 2, 3]
        assert right.metric("attnpolicy_steps_total", {"model": "echo", "outcome": "fresh"}) == 1


def test_a_server_that_stays_away_is_unavailable(connect):
    with serving({"echo": Echo()}) as address:
        policy = connect(address, timeout=1)
    with policy, pytest.raises(attnpolicy.UnavailableError, match="Cannot reach it"):
        policy.act([policy.episode()], [flat(1)])


def test_a_new_version_may_take_other_frames_but_not_other_actions(connect):
    with serving({"echo": Echo()}) as address, connect(address) as policy:
        old, new = policy.episode(), policy.episode()
        policy.act([old], [flat(1)])
        address.models["echo"].swap(Echo("2", height=20, padding="zeros"))
        decisions = policy.act([old, new], [flat(2)] * 2)
        assert [(d.version, d.values.tolist()) for d in decisions] == [("1", [1, 1, 1, 2]), ("2", [0, 0, 0, 2])]
        with pytest.raises(InputError, match="actions differ"):
            address.models["echo"].swap(Recorder(version="3"))


def test_a_pinned_client_stays_on_its_version():
    with serving({"echo": Echo()}) as address, attnpolicy.connect(address) as policy:
        policy.pin()
        address.models["echo"].swap(Echo("2"))
        assert policy.episode().act(flat(1)).version == "1"


def test_a_late_answer_is_an_error_and_its_frame_is_forgotten(connect):
    model = slow_echo()
    with serving({"echo": model}) as address, connect(address) as policy:
        episode = policy.episode()
        policy.act([episode], [flat(1)])
        model.stall()
        with pytest.raises(attnpolicy.LateError, match="Frame 77") as caught:
            policy.act([episode], [flat(2)], deadline=0.2, frame_id=77)
        model.go.set()
        [decision] = policy.act([episode], [flat(3)], deadline=60, frame_id=78)
    assert caught.value.frame_ids == (77,) and (decision.frame_id, decision.values.tolist()) == (78, [1, 1, 1, 3])
    assert decision.seconds >= 0.01


def test_a_thousand_episodes_with_maps_in_one_call(address, connect):
    with connect(address, model="cue") as policy:
        decisions = policy.act(
            [policy.episode() for _ in range(1000)], [flat(n % 250) for n in range(1000)], saliency="attention"
        )
    assert [round(255 * d.saliency[0, 0]) for d in decisions] == [n % 250 for n in range(1000)]


@pytest.mark.parametrize("real_time", [False, True])
def test_overlapping_calls_keep_their_order_or_give_way_to_the_newest(real_time):
    model = slow_echo()

    async def camera(address):
        async with await attnpolicy.connect_async(address, real_time=real_time) as policy, policy.episode() as episode:
            first = asyncio.create_task(episode.act(flat(1)))
            await asyncio.to_thread(model.running.wait)
            rest = [asyncio.create_task(episode.act(flat(level), frame_id=level)) for level in (2, 3, 4)]
            await asyncio.sleep(0)
            model.go.set()
            return await asyncio.gather(first, *rest, return_exceptions=True)

    with serving({"echo": model}) as address:
        model.stall()
        results = run_async(camera(address))
    dropped = [result.frame_ids for result in results if isinstance(result, attnpolicy.DroppedError)]
    assert (dropped, results[-1].values.tolist()) == (([(2,), (3,)], [1, 1, 1, 4]) if real_time else ([], [1, 2, 3, 4]))


def test_tasks_share_a_message_and_only_the_faulty_or_cancelled_ones_fail():
    model = Echo()

    async def tasks(address):
        async with await attnpolicy.connect_async(address) as policy:
            episodes = [policy.episode() for _ in range(5)]
            await asyncio.gather(*(episode.act(flat(1)) for episode in episodes))
            frames = [flat(2), flat(255), flat(2).T, flat(2), flat(2)]
            calls = [asyncio.create_task(episode.act(frame)) for episode, frame in zip(episodes, frames, strict=True)]
            await asyncio.sleep(0)
            calls[3].cancel()
            results = await asyncio.gather(*calls, return_exceptions=True)
            return results, await policy.act(episodes, [flat(3)] * 5)

    with serving({"echo": model}) as address:
        results, after = run_async(tasks(address))
    assert len(model.batches[0]) == 5
    assert [type(result) for result in results[1:4]] == [ServerError, InputError, asyncio.CancelledError]
    assert [decision.values[2] for decision in after] == [2, 1, 1, 1, 2]


def test_a_running_async_stream_hears_why_it_was_ended():
    async def main(address):
        async with await attnpolicy.connect_async(address) as policy:
            first = policy.episode()
            await first.act(flat(1))
            with pytest.raises(attnpolicy.LimitError, match="at most 1 episodes"):
                await policy.episode().act(flat(2))
            assert (await first.act(flat(3))).frame_id == 1

    with serving({"echo": Echo()}, episodes=1) as address:
        run_async(main(address))


def test_an_idle_episode_goes_on_unnoticed(connect):
    with serving({"echo": Echo()}, idle_seconds=0.3) as address, connect(address) as policy:
        episode = policy.episode()
        policy.act([episode], [flat(1)])
        eventually(lambda: address.metric("attnpolicy_streams") == 0)
        assert policy.act([episode], [flat(2)])[0].values.tolist() == [1, 1, 1, 2]


def test_the_empty_message_from_a_proxys_error_page_is_no_answer(connect, monkeypatch):
    async def bad_gateway(service, _, context):
        await context.read()
        await context.write(b"")
        await context.abort(Code.UNAVAILABLE, "502")

    plays = [PolicyService._play, bad_gateway]

    async def play(*arguments):
        await plays.pop()(*arguments)

    monkeypatch.setattr(PolicyService, "_play", play)
    with serving({"echo": Echo()}) as address, connect(address) as policy:
        assert policy.act([policy.episode()], [flat(1)])[0].values.tolist() == [1] * 4 and not plays


def test_a_closed_connection_says_so(address, connect):
    with connect(address, model="echo") as policy:
        policy.act([policy.episode()], [flat(1)])
    with pytest.raises(InputError, match="closed"):
        policy.act([policy.episode()], [flat(1)])


def test_ctrl_c_interrupts_a_call_and_the_episode_goes_on():
    script = """
import sys, numpy, attnpolicy
episode = attnpolicy.connect(sys.argv[1]).episode()
try:
    episode.act(numpy.full((8, 8, 3), 1, numpy.uint8))
except KeyboardInterrupt:
    print("interrupted", flush=True)
    print(episode.act(numpy.full((8, 8, 3), 2, numpy.uint8)).values)
"""
    model = slow_echo()
    with serving({"echo": model}) as address:
        model.stall()
        with subprocess.Popen([sys.executable, "-c", script, address], stdout=subprocess.PIPE, text=True) as client:
            assert model.running.wait(60)
            time.sleep(0.2)
            client.send_signal(signal.SIGINT)
            assert client.stdout.readline() == "interrupted\n"
            model.go.set()
            assert client.communicate(timeout=60)[0] == "[2. 2. 2. 2.]\n" and client.returncode == 0


def test_episodes_are_limited_and_finished_ones_make_room():
    with serving({"echo": Echo()}, episodes=3) as address, attnpolicy.connect(address) as policy:
        for level in range(10):
            with policy.episode() as episode:
                assert episode.act(flat(level)).values.tolist() == [level] * 4
        with pytest.raises(attnpolicy.LimitError, match="at most 3 episodes") as caught:
            policy.act([policy.episode() for _ in range(4)], [flat(0)] * 4)
        assert caught.value.code == "RESOURCE_EXHAUSTED"
        assert len(policy.act([policy.episode() for _ in range(3)], [flat(0)] * 3)) == 3


def test_a_stalled_server_times_out_and_its_late_answer_is_never_used():
    model = slow_echo()
    with serving({"echo": model}) as address, attnpolicy.connect(address, timeout=2) as policy:
        episode = policy.episode()
        episode.act(flat(1))
        model.go.clear()
        with pytest.raises(attnpolicy.ServerTimeoutError, match="DEADLINE_EXCEEDED: no answer in 2 s"):
            episode.act(flat(2))
        model.go.set()
        assert episode.act(flat(3)).values.tolist() == [1, 1, 1, 3]


def test_an_episode_never_goes_on_with_other_weights():
    with serving({"echo": Echo()}) as address:
        policy = attnpolicy.connect(address)
        episode = policy.episode()
        episode.act(flat(1))
    port = port_of(address)
    with serving({"echo": Echo("2")}, port), policy:
        with pytest.raises(attnpolicy.ResumeError, match=r"cannot be resumed.*now version 2"):
            episode.act(flat(2))
        assert policy.episode().act(flat(2)).version == policy.version == "2"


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
    with pytest.raises(InputError, match="Write grpc://"):
        attnpolicy.connect(f"http://{address}")
    with pytest.raises(attnpolicy.UnavailableError, match="It has no TLS"):
        attnpolicy.connect(f"grpcs://{address}")
    with serving({"echo": Echo()}) as stopped:
        pass
    with pytest.raises(attnpolicy.UnavailableError, match="Is `attnpolicy serve` running"):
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
