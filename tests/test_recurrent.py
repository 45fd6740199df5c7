"""State, the last action and the reward stay within their episode and model version, on every path."""

import asyncio
import time
from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc as triton
from hypothesis import given
from hypothesis import strategies as st
from recurrent_toys import RECALL_SPEC, assert_follows, expected, script, write_recall
from robustness_toys import status_of
from serving_toys import Code, port_of, refusal, rgb, stream, tensors
from toys import run_async, serving
from tritonclient.utils import InferenceServerException

import attnpolicy
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.envs import open_worlds
from attnpolicy.explain.run import Explanation, Sight, explain, recorded
from attnpolicy.explain.subject import decide
from attnpolicy.local import LocalPolicy
from attnpolicy.model import OnnxModel
from attnpolicy.recordings import open_recording, write_recording
from attnpolicy.robustness.footage_cases import _Excerpt
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import make
from attnpolicy.robustness.replay import replay
from attnpolicy.robustness.screening import Reel, screen
from attnpolicy.rollout import Game, rollout
from attnpolicy.serving.realtime import Inbox, Work

NEWER = 0.9  # the second version's fade


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_recall(tmp_path_factory.mktemp("models") / "recall.onnx")


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    return OnnxModel(write_recall(tmp_path_factory.mktemp("models") / "recall.onnx", NEWER))


@pytest.fixture
def address(file):
    with serving({"recall": OnnxModel(file)}) as address:
        yield address


@pytest.fixture(params=["local", "served"])
def policy(request, file):
    local = request.param == "local"
    with attnpolicy.load(file) if local else attnpolicy.connect(request.getfixturevalue("address")) as policy:
        yield policy


def play(episode, steps, **options):
    return [episode.act(frame, reward=reward, **options).values for frame, reward in steps]


class Slowed(OnnxModel):
    seconds = 0

    def run(self, *arguments):
        time.sleep(self.seconds)
        return super().run(*arguments)


def test_any_interleaving_of_clients_and_resets_keeps_episodes_apart(file, address):
    with attnpolicy.connect(address) as one, attnpolicy.connect(address) as two:
        policies = attnpolicy.load(file), one, two

        @given(
            st.lists(st.tuples(st.integers(0, 2), st.sets(st.integers(0, 2), min_size=1), st.booleans()), max_size=9)
        )
        def check(calls):
            running = {}
            for number, (client, slots, reset) in enumerate(calls):
                keys = [(client, slot) for slot in slots]
                for at, key in enumerate(keys):
                    if key not in running or (reset and at == 0):
                        running[key] = policies[client].episode(), []
                    running[key][1].append(script(3 * number + at, 2)[1])
                frames, rewards = zip(*(running[key][1][-1] for key in keys), strict=True)
                decisions = policies[client].act([running[key][0] for key in keys], frames, reward=rewards)
                for key, decision in zip(keys, decisions, strict=True):
                    np.testing.assert_allclose(decision.values, expected(running[key][1])[-1], atol=2e-4)

        check()


def test_asyncio_clients_that_share_batches_keep_their_own_state(file):
    async def one(policy, steps):
        episode = policy.episode()
        decisions = await asyncio.gather(*(episode.act(frame, reward=reward) for frame, reward in steps))
        assert_follows([decision.values for decision in decisions], steps)

    async def main():
        async with await attnpolicy.connect_async(address) as a, await attnpolicy.connect_async(address) as b:
            await asyncio.gather(*(one((a, b)[seed % 2], script(seed, 3 + seed)) for seed in range(10)))

    with serving({"recall": OnnxModel(file)}) as address:
        run_async(main())
        frames, runs = (address.metric(f"attnpolicy_batch_size_{x}", {"model": "recall"}) for x in ("sum", "count"))
    assert frames == 75 and runs < 40


def test_a_restarted_server_resumes_the_episode_and_another_version_never_does(file, newer):
    steps = script(0)
    with ExitStack() as first:
        address = first.enter_context(serving({"recall": OnnxModel(file)}))
        with attnpolicy.connect(address) as policy, policy.episode() as episode:
            values = play(episode, steps[:3])
            first.close()
            with serving({"recall": newer}, port_of(address)), pytest.raises(attnpolicy.ResumeError):
                play(episode, steps[3:])
            with serving({"recall": OnnxModel(file)}, port_of(address)):
                assert_follows(values + play(episode, steps[3:]), steps)


def test_after_a_reload_old_and_new_episodes_share_a_call(address, newer):
    before, after = script(0), script(1, 3)
    with attnpolicy.connect(address) as policy:
        old, new = policy.episode(), policy.episode()
        values = play(old, before[:3])
        address.models["recall"].swap(newer)
        pairs = [
            policy.act([old, new], [a[0], b[0]], reward=[a[1], b[1]]) for a, b in zip(before[3:], after, strict=True)
        ]
    assert_follows(values + [pair[0].values for pair in pairs], before)
    assert_follows([pair[1].values for pair in pairs], after, NEWER)


def test_a_state_is_taken_only_with_its_version(address, newer):
    (first, _), (second, reward) = steps = script(0, 2)
    with stream(address) as ask:
        [last] = ask(rgb(first))
    address.models["recall"].swap(newer)
    resumed = {"state": last.state, "reward": reward, "model_version": last.model_version}
    with stream(address) as ask:
        assert_follows([last.values, ask(rgb(second, step=resumed))[0].values], steps)
    with stream(address) as ask:
        code, message = refusal(ask, rgb(second, step={"state": last.state}))
        assert code == Code.INVALID_ARGUMENT and "model_version" in message
    with stream(address) as ask:
        ask(rgb(first))
        assert refusal(ask, rgb(second, step=resumed))[0] == Code.INVALID_ARGUMENT


def test_a_late_frame_leaves_no_trace_in_the_state(file):
    model, steps = Slowed(file), script(0)
    with serving({"recall": model}) as address, attnpolicy.connect(address) as served:
        for policy in (LocalPolicy("recall", model), served):
            episode, values = policy.episode(), []
            for step in steps[:3]:
                model.seconds = 0.05
                with pytest.raises(attnpolicy.LateError):
                    play(episode, script(9, 2)[1:], deadline=0.02)
                model.seconds = 0
                values += play(episode, [step])
            assert_follows(values, steps[:3])


def test_a_dropped_frames_reward_passes_to_its_own_episode_alone(address):
    steps, other = script(0, 4), script(1, 1)

    async def main():
        async with await attnpolicy.connect_async(address, real_time=True) as policy:
            episode = policy.episode()
            first = await episode.act(steps[0][0])
            calls = [episode.act(frame, reward=reward) for frame, reward in steps[1:]]
            return first, *await asyncio.gather(*calls, policy.episode().act(other[0][0]), return_exceptions=True)

    first, *dropped, last, fresh = run_async(main())
    assert [type(error) for error in dropped] == [attnpolicy.DroppedError] * 2
    assert_follows([first.values, last.values], [steps[0], (steps[3][0], sum(reward for _, reward in steps))])
    assert_follows([fresh.values], other)


@pytest.mark.parametrize(
    ("newest", "inherits"), [({"steps": [{}]}, True), ({"steps": [{"start": True}]}, False), ({"finished": [0]}, False)]
)
def test_a_real_time_stream_passes_state_and_reward_on_but_not_into_a_new_episode(newest, inherits):
    waiting = {"start": True, "reward": 2, "state": b"kept", "model_version": "one"}
    requests = iter([pb.PlayRequest(steps=[waiting]), pb.PlayRequest(**{"steps": [{}]} | newest)])

    async def read():
        return (request := next(requests, None)) and Work(request.SerializeToString())

    async def main():
        inbox = Inbox(read)
        return [await inbox.get() for _ in range(2)][1].steps[0]

    step = run_async(main())
    assert (step.reward, step.state, step.model_version) == ((2, b"kept", "one") if inherits else (0, b"", ""))


def test_sequences_keep_their_state_reward_and_version(address, newer):
    def infer(sequence, step, **flags):
        inputs = tensors(frame=step[0][None], reward=np.float32([step[1]]))
        return client.infer("recall", inputs, sequence_id=sequence, **flags).as_numpy("values")[0]

    scripts, values = {1: script(1), "1": script(2)}, {1: [], "1": []}
    with triton.InferenceServerClient(address) as client:
        assert [port.name for port in client.get_model_metadata("recall").inputs] == ["frame", "reward"]
        for at in range(6):
            for sequence, steps in scripts.items():
                values[sequence].append(infer(sequence, steps[at], sequence_start=at == 0))
            if at == 2:
                address.models["recall"].swap(newer)
        for sequence, steps in scripts.items():
            assert_follows(values[sequence], steps)
        again = [infer(1, step, sequence_start=at == 0) for at, step in enumerate(scripts[1])]
        assert_follows(again, scripts[1], NEWER)

        with pytest.raises(InferenceServerException, match="UINT8"):
            infer(1, (np.zeros((4, 4), np.uint8), 0), sequence_start=True)
        with pytest.raises(InferenceServerException, match="unknown"):  # and not the state of the game before
            infer(1, scripts[1][1])
        with pytest.raises(InferenceServerException, match="recurrent"):
            client.infer("recall", tensors(observation=np.zeros((1, 3, 84, 84), np.uint8)))


@pytest.mark.parametrize("kind", ["attention", "perturbation", "sarfa"])
def test_maps_do_not_move_the_state(policy, kind):
    steps, episode = script(0, 3), policy.episode()
    decisions = [episode.act(frame, reward=reward, saliency=kind) for frame, reward in steps]
    assert_follows([decision.values for decision in decisions], steps)
    assert all(decision.saliency.shape == (36, 48) and decision.saliency.any() for decision in decisions)


def test_games_that_follow_each_other_on_a_world_start_afresh(policy):
    games = {}
    with open_worlds(RECALL_SPEC.env, 2) as worlds:
        for steps in rollout(policy, worlds, [Game(seed) for seed in range(5)]):
            for step in steps:
                games.setdefault(step.game.seed, []).append(step)
    for steps in games.values():
        assert_follows([step.decision.values for step in steps], [(step.frame, step.reward) for step in steps])
    assert [steps[-1].score for steps in games.values()] == [9] * 5


def test_the_harness_gives_each_game_a_twin_with_its_own_state_and_replays_a_failure(policy):
    perturb = ["darkness=0", "delayed_frames=1"]
    report = run_suite(policy, perturb=perturb, episodes=6, worlds=4)
    clean, same, late = report.conditions
    assert clean.returns == same.returns == (9,) * 6 and same.disagreement == same.attention_drift == 0
    assert late.verdict == "fail" and late.disagreement > 0.3
    alone = run_suite(policy, perturb=perturb, episodes=6, worlds=1, cases=0).conditions[2]
    assert (alone.returns, alone.disagreement) == (late.returns, late.disagreement)
    replayed = replay(late.case, policy)
    assert replayed.fails and replayed.exact


@pytest.fixture(scope="module")
def recording(file, tmp_path_factory):
    path = tmp_path_factory.mktemp("recordings") / "games.npz"
    assert status_of("play", file, "--episodes", 4, "--record", path) == 0
    return path


def games_in(path):
    with np.load(path) as arrays:
        steps = list(zip(arrays["frames"], arrays["arrival_rewards"].tolist(), strict=True))
    return [steps[at : at + 11] for at in range(0, len(steps), 11)]


@pytest.mark.parametrize("every", [1, 2])
def test_a_recording_gives_back_its_starts_and_rewards(policy, recording, every):
    shown = [decisions for _, decisions in screen(policy, Reel(str(recording), 0, every), [make("darkness", 0)])]
    wanted = []
    for game in games_in(recording):
        earned = np.diff(np.cumsum([reward for _, reward in game])[::every], prepend=0)
        wanted += list(expected(zip([frame for frame, _ in game[::every]], earned, strict=True)))
    for lane in (0, 1):
        np.testing.assert_allclose([decisions[lane].values for decisions in shown], wanted, atol=2e-4)
    if every == 1:
        assert [decisions[0].action for decisions in shown] == np.load(recording)["actions"].tolist()


def test_a_failure_on_a_recording_replays(policy, recording):
    late = run_suite(policy, perturb="delayed_frames=1", frames=recording).conditions[1]
    replayed = replay(late.case, policy)
    assert late.verdict == "fail" and replayed.fails and replayed.exact


def test_a_moments_lead_in_goes_on_from_the_state_and_version_before_it(address, newer, tmp_path):
    steps = script(0, 30)
    with write_recording(tmp_path / "long.npz") as recorder:
        for frame, reward in steps:
            recorder.add(frame, reward=reward)
    with attnpolicy.connect(address) as policy:
        excerpt = _Excerpt(policy, Reel(str(tmp_path / "long.npz"), 0), 29, lead_in=20)
        address.models["recall"].swap(newer)
        actions = [action for _, action, _ in excerpt.play(None)]
    assert actions == expected(steps)[10:].argmax(axis=1).tolist() != expected(steps, NEWER)[10:].argmax(1).tolist()


@pytest.fixture
def explained(monkeypatch):
    """The values behind each moment that `explain` scores."""
    values = []

    def score(policy, moments):
        values.extend(decide(policy, query, [query.observation])[0].values for query, _ in moments)
        return []

    monkeypatch.setattr("attnpolicy.explain.run.score", score)
    return values


def test_explain_asks_from_the_state_before_each_frame(policy, recording, explained, tmp_path):
    explain(policy, recorded(open_recording(recording)), tmp_path, steps=4, skip=9)
    first, second, *_ = map(expected, games_in(recording))
    np.testing.assert_allclose(explained, [*first[9:], *second[:2]], atol=2e-4)


def test_explain_stays_on_one_version_through_a_reload(address, newer, explained, tmp_path):
    steps, served = script(0, 3), address.models["recall"]
    with attnpolicy.connect(address) as policy:
        sights = [Sight(frame, reward=reward) for frame, reward in steps]
        explain(policy, sights, tmp_path, steps=3, watch=lambda _: served.swap(newer))
    assert_follows(explained, steps)


def test_the_explain_command_scores_every_map(file, tmp_path):
    assert status_of("explain", file, "--steps", 3, "--out", tmp_path) == 0
    maps = Explanation.from_json((tmp_path / "explain.json").read_text(), "").maps
    assert [row.kind for row in maps if row.random_head is not None] == ["attention", "perturbation", "sarfa"]


def test_int8_keeps_the_memory(file, tmp_path):
    assert status_of("export", file, "--int8", "--episodes", 5, "-o", tmp_path / "int8.onnx") == 0
    tuned, steps = attnpolicy.load(tmp_path / "int8.onnx"), script(0)
    assert tuned.spec.int8.retention == 1 and b"QuantizeLinear" in tuned.model.data
    np.testing.assert_allclose(play(tuned.episode(), steps), expected(steps), atol=0.06)
