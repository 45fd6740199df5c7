"""Training, serving and testing feed the network the same bytes."""

import grpc
import numpy as np
import pytest
import torch
from toys import CUE_SPEC, Recorder, noise, serving

import attnpolicy
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.envs import describe, open_worlds
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.suites import PAPER, Suite
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import PolicySpec
from attnpolicy.training.actor import TorchModel
from attnpolicy.training.qlearner import QLearner
from attnpolicy.training.recipes import RECIPES


def served_to_our_client(spec, frames):
    model = Recorder(spec)
    with serving({"m": model}) as address, attnpolicy.connect(address) as policy, policy.episode() as episode:
        for frame in frames:
            episode.act(frame)
    return model.seen


def served_raw(spec, frames):
    model = Recorder(spec)
    wire = [pb.Frame(encoding=pb.ENCODING_RGB, height=len(f), width=f.shape[1], data=f.tobytes()) for f in frames]
    with serving({"m": model}) as address, grpc.insecure_channel(address) as channel:
        play = channel.stream_stream("/attnpolicy.v1.PolicyService/Play", pb.PlayRequest.SerializeToString)
        list(play(pb.PlayRequest(steps=[pb.Step(frame=frame)]) for frame in wire))
    return model.seen


def test_on_real_pong_frames():
    recipe, env = (
        RECIPES["quick"].changed(worlds=1, replay=200, warm_up=200),
        describe("ALE/Pong-v5").changed(max_steps=60),
    )
    learner, acted_on, raw = QLearner(recipe, 6, torch.device("cpu")), [], []
    learner.online.register_forward_pre_hook(lambda _, inputs: acted_on.append(inputs[0].numpy().copy()))
    with open_worlds(env, 1) as worlds:
        spec = PolicySpec(frames=recipe.frames, actions=worlds[0].actions, env=env)
        for steps in rollout(LocalPolicy("", TorchModel(learner.online, spec, 1)), worlds, [Game(5, epsilon=1)]):
            learner.observe(steps, 0)
            raw.append(steps[0].frame)
    trained = np.concatenate(acted_on)
    assert len(np.unique(trained, axis=0)) > 40
    assert np.array_equal(learner.replay.stacks(torch.arange(61)), trained)
    assert np.array_equal(served_to_our_client(spec, raw), trained)
    assert np.array_equal(served_raw(spec, raw), trained)
    tested = Recorder(spec)  # the harness's random play on seed 5 is the same game
    run_suite(LocalPolicy("", tested), Suite("none", ()), env=env, episodes=1, seed=5)
    assert np.array_equal(tested.seen[1::2], trained)


@pytest.mark.parametrize("resize", ["stretch", "pad", "crop"])
@pytest.mark.parametrize("colour", ["grey", "rgb"])
def test_on_720p_frames(resize, colour):
    spec = CUE_SPEC.changed(frames=CUE_SPEC.frames.changed(resize=resize, colour=colour, padding="zeros"))
    frames = [noise(seed, 9, 16).repeat(80, 0).repeat(80, 1) for seed in range(3)]
    local = Recorder(spec)
    episode = LocalPolicy("", local).episode()
    for frame in frames:
        episode.act(frame)
    assert np.array_equal(served_to_our_client(spec, frames), local.seen)
    assert np.array_equal(served_raw(spec, frames), local.seen)


@pytest.mark.parametrize("served", [False, True])
def test_perturbed_pixels_reach_the_network(served):
    env = describe("ALE/Pong-v5").changed(max_steps=30)
    model = Recorder(CUE_SPEC.changed(frames=RECIPES["quick"].frames, actions=("NOOP",), env=env))
    with serving({"m": model}) as address, attnpolicy.connect(address) as remote:
        run_suite(remote if served else LocalPolicy("", model), PAPER, episodes=1)
    # With one action, all five games show the same screens, so any difference is the perturbation's.
    played = [batch for batch in model.batches if len(batch) == 5]  # the others are comparisons with clean frames
    clean, easy, moderate, difficult, random = np.array(played)[5:, :, -1].swapaxes(0, 1).astype(int)
    assert np.array_equal(clean, random)
    # 25.5 levels a channel are 17 in grey, and about 5 after averaging 8 pixels into one.
    assert (easy - clean).std(axis=(1, 2)) == pytest.approx(5.2, abs=1)
    for tinted, hues in ((moderate, range(1, 2)), (difficult, range(5, 30))):
        changed = (tinted != clean).any(axis=(1, 2))
        assert 0.2 < changed.mean() < 0.8
        assert len(set(tinted[changed, 30, 2])) in hues
