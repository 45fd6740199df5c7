"""Zips that the real Stable-Baselines3 saves, against its deterministic `predict`."""

import json
import os
import re
import shlex
import subprocess
import sys
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import gymnasium
import numpy as np
import pytest
import torch
import toys  # noqa: F401 (registers the environments)
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st
from sb3_contrib import QRDQN
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.atari_wrappers import WarpFrame
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage

import attnpolicy
from attnpolicy.errors import InputError
from attnpolicy.importing import import_file
from attnpolicy.importing.sb3 import ACTIVATIONS
from attnpolicy.importing.tensors import read_tensors

GUIDE = (Path(__file__).parents[1] / "docs" / "sb3.md").read_text("utf-8")


def cue(wrap=lambda env: env, stack=1):
    return VecFrameStack(DummyVecEnv([lambda: wrap(gymnasium.make("Cue-v0"))]), stack)


def warped(env):
    return WarpFrame(env, width=40, height=36)


def scaled(env):
    space = gymnasium.spaces.Box(0, 1, (3, 36, 48), np.float32)
    return TransformObservation(env, lambda frame: frame.transpose(2, 0, 1) / np.float32(255), space)


def make(algorithm, env, policy="CnnPolicy", **options):
    small = {"buffer_size": 10} if algorithm in (DQN, QRDQN) else {"n_steps": 4}
    small |= {"batch_size": 4} if algorithm is PPO else {}
    model = algorithm(policy, env, policy_kwargs=options, seed=0, device="cpu", **small)
    with torch.no_grad():
        for weight in model.policy.parameters():  # so that no bias is zero, and no two networks are copies
            weight += torch.randn_like(weight) / 50
    return model


def saved(model, folder):
    model.save(folder / "agent")
    return folder / "agent.zip"


def their_values(model, observation):
    policy = model.policy
    with torch.no_grad():
        tensor = policy.obs_to_tensor(observation)[0]
        if isinstance(model, DQN):
            return policy.q_net(tensor)[0].numpy()
        if isinstance(model, QRDQN):
            return policy.quantile_net(tensor)[0].mean(0).numpy()
        return policy.get_distribution(tensor).distribution.logits[0].numpy()


def assert_same_play(model, env, path, steps=100):
    """They get their own wrappers' observations, and we get the raw frames."""
    policy = attnpolicy.load(path)
    observation, episode = env.reset(), policy.episode()
    for _ in range(steps):
        decision = episode.act(env.get_attr("unwrapped")[0].screen)
        action, wanted = model.predict(observation, deterministic=True)[0], their_values(model, observation)
        assert decision.action == action[0]
        values = (
            decision.values if isinstance(model, DQN | QRDQN) else torch.tensor(decision.values).log_softmax(0).numpy()
        )
        assert values == pytest.approx(wanted, rel=1e-4, abs=1e-4)
        observation, _, done, _ = env.step(action)
        episode = policy.episode() if done[0] else episode


@pytest.mark.parametrize(
    ("algorithm", "wrap", "stack", "options"),
    [
        (DQN, warped, 4, {}),
        (DQN, None, 1, {"net_arch": [16, 8], "normalize_images": False}),
        (DQN, warped, 2, {"policy": "MlpPolicy"}),
        (QRDQN, warped, 4, {"n_quantiles": 7, "net_arch": [4] * 6}),
        (PPO, warped, 4, {}),
        (PPO, None, 2, {"share_features_extractor": False, "net_arch": {"pi": [8], "vf": [4, 4]}}),
        (PPO, scaled, 1, {"normalize_images": False}),
        (A2C, None, 1, {"features_extractor_class": NatureCNN, "features_extractor_kwargs": {"features_dim": 32}}),
        (A2C, warped, 1, {"normalize_images": False, "activation_fn": torch.nn.ELU, "net_arch": [8]}),
    ],
)
def test_an_imported_agent_acts_as_predict_does(tmp_path, algorithm, wrap, stack, options):
    env = cue(wrap or (lambda env: env), stack)
    model = make(algorithm, env, **options).learn(4)
    done = import_file(saved(model, tmp_path), tmp_path / "ours.onnx", env="Cue-v0")
    assert done.batched and (done.spec.frames.stack, done.spec.provenance.steps) == (stack, 4)
    assert_same_play(model, env, done.path)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_is_pytorchs(tmp_path, activation):
    env = cue()
    model = make(DQN, env, "MlpPolicy", activation_fn=getattr(torch.nn, activation), net_arch=[16])
    assert_same_play(model, env, import_file(saved(model, tmp_path), tmp_path / "ours.onnx").path, steps=3)


def test_vecnormalize_is_refused_unless_it_leaves_the_frames_alone(tmp_path):
    for algorithm, inner in ((PPO, VecTransposeImage(cue())), (DQN, cue(scaled)), (PPO, cue(scaled))):
        model = make(algorithm, VecNormalize(inner), normalize_images=False).learn(8)
        with pytest.raises(InputError, match="VecNormalize"):
            import_file(saved(model, tmp_path), tmp_path / "ours.onnx", pixel_range=1)
    env = VecNormalize(cue(), norm_obs=False)
    model = make(PPO, env).learn(4)
    assert_same_play(model, env, import_file(saved(model, tmp_path), tmp_path / "ours.onnx").path, steps=5)


class Inverted(NatureCNN):
    """The same weights as the usual extractor, and other outputs."""

    def forward(self, observations):
        return super().forward(1 - observations)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Cue-v0", {"features_extractor_class": Inverted}, "features extractor is test_import_sb3.Inverted"),
        ("Cue-v0", {"activation_fn": lambda: torch.nn.LeakyReLU(0.5), "net_arch": [4]}, "its activation is"),
        (
            "Cue-v0",
            {"policy": type("Mine", (PPO.policy_aliases["CnnPolicy"],), {"__module__": "my"})},
            "class, from my,",
        ),
        ("CartPole-v1", {"policy": "MlpPolicy"}, r"shape \(4,\)"),
        ("Pendulum-v1", {"policy": "MlpPolicy"}, "action space is Box"),
    ],
)
def test_what_the_zip_does_not_hold_is_refused(tmp_path, env, options, message):
    with pytest.raises(InputError, match=message):
        import_file(saved(make(PPO, env, **options), tmp_path), tmp_path / "ours.onnx")


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A model, and the files in its zip."""
    model = make(A2C, cue(), net_arch=[8, 8], features_extractor_kwargs={"features_dim": 8}).learn(4)
    with ZipFile(saved(model, tmp_path_factory.mktemp("agent"))) as archive:
        return model, {name: archive.read(name) for name in archive.namelist()}


def zipped(folder, files):
    with ZipFile(folder / "agent.zip", "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return folder / "agent.zip"


def torch_saved(value):
    torch.save(value, stream := BytesIO())
    return stream.getvalue()


def test_a_zip_of_the_gym_era_imports_even_packed_again_in_a_folder(tmp_path, agent):
    """Then, spaces had `shape`, actor and critic shared layers, and there was one features extractor."""
    model, files = agent
    data = json.loads(files["data"].replace(b"gymnasium.", b"gym.").replace(b'"_shape"', b'"shape"'))
    data["action_space"]["n"] = 3
    weights = {
        name.replace("policy_net.0", "shared_net.0").replace("policy_net.2", "policy_net.0"): weight
        for name, weight in model.policy.state_dict().items()
        if not name.startswith(("pi_", "vf_"))
    }
    old = {"agent/data": json.dumps(data), "agent/policy.pth": torch_saved(weights), "__MACOSX/agent/._policy.pth": ""}
    zipped(tmp_path, old)
    assert_same_play(model, cue(), import_file(tmp_path / "agent", tmp_path / "ours.onnx").path, steps=5)


def test_old_vecnormalize_kept_the_space_but_shows_in_the_last_observation(tmp_path, agent):
    from stable_baselines3.common.save_util import data_to_json

    last = {"_last_obs": np.ones((1, 3, 36, 48)), "_last_original_obs": np.ones((1, 3, 36, 48), np.uint8)}
    data = json.dumps(json.loads(agent[1]["data"]) | json.loads(data_to_json(last)))
    with pytest.raises(InputError, match="VecNormalize"):
        import_file(zipped(tmp_path, agent[1] | {"data": data}), tmp_path / "ours.onnx")


def test_a_call_in_the_weights_is_not_made(tmp_path, agent):
    class Caller:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "called"),)

    weights = torch_saved(agent[0].policy.state_dict() | {"extra": Caller()})
    import_file(zipped(tmp_path, agent[1] | {"policy.pth": weights}), tmp_path / "ours.onnx")
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize(
    "changes",
    [{"data": "{"}, {"data": "[]"}, {"data": "{}"}, {"policy.pth": b"\x80\x02"}, {"policy.pth": torch_saved({})}],
)
def test_a_damaged_zip_is_named(tmp_path, agent, changes):
    with pytest.raises(InputError, match=r"agent\.zip cannot be read"):
        import_file(zipped(tmp_path, agent[1] | changes), tmp_path / "ours.onnx")


def test_a_cut_zip_and_a_bare_checkpoint_are_named(tmp_path, agent):
    for data, message in (
        (zipped(tmp_path, agent[1]).read_bytes()[:9999], "cannot be read"),
        (agent[1]["policy.pth"], "import_torch"),
    ):
        (tmp_path / "file").write_bytes(data)
        with pytest.raises(InputError, match=message):
            import_file(tmp_path / "file", tmp_path / "ours.onnx")


@given(
    shape=st.lists(st.integers(1, 4), min_size=2, max_size=4),
    start=st.integers(0, 2),
    dtype=st.sampled_from([torch.float16, torch.float32, torch.float64]),
)
def test_tensors_read_back_whatever_view_was_saved(shape, start, dtype):
    whole = torch.arange(3 * np.prod(shape), dtype=dtype).reshape(3, *shape)
    views = {"whole": whole, "part": whole[start:, ::2].transpose(0, -1), "one": whole.flatten()[start]}
    read = read_tensors(torch_saved(views | {"count": torch.tensor(3)}))
    assert {name: each.tolist() for name, each in read.items()} == {name: each.tolist() for name, each in views.items()}


def test_importing_a_zip_loads_neither_torch_nor_sb3_nor_a_gym(tmp_path, agent):
    paths = [str(zipped(tmp_path, agent[1])), str(tmp_path / "ours.onnx")]
    script = f"import sys, attnpolicy.importing as i; i.import_file(*{paths}); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "onnx" in loaded and not loaded & {"torch", "stable_baselines3", "gym", "gymnasium", "cloudpickle"}


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training, function = re.findall(r"```python\n(.*?)```", GUIDE, re.S)
    exec(training.replace("10_000_000", "4").replace("100_000", "10"), {})
    Path("my_agent.py").write_text(function)
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^attnpolicy .*", GUIDE, re.M)]
    assert [words[1] for words in commands] == ["import", "play", "test", "play"]
    for _, name, *words in commands:
        short = [] if name == "import" else ["--episodes", "2", "--max-steps", "5"]
        done = subprocess.run(
            [sys.executable, "-m", "attnpolicy", name, *words, *short], capture_output=True, text=True
        )
        assert done.returncode in ((1, 3) if name == "test" else (0,)) and "Error" not in done.stderr, done.stderr
    atari = attnpolicy.load("dqn_pong.onnx").spec.env.atari
    assert (atari.frame_skip, atari.sticky_actions, atari.auto_fire) == (4, 0, True)
    assert json.loads(Path("report/report.json").read_text())["verdict"] != "pass"  # it has learnt nothing
