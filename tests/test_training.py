import shutil
import signal
import time
from threading import Event

import numpy as np
import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import noise

import attnpolicy
from attnpolicy import InputError
from attnpolicy.envs import describe, open_worlds
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import FrameSpec, PolicySpec
from attnpolicy.training import devices, runs
from attnpolicy.training.devices import choose_device
from attnpolicy.training.export import ExportError, export_network, export_run
from attnpolicy.training.learner import load_weights
from attnpolicy.training.networks import QNetwork
from attnpolicy.training.qlearner import QLearner
from attnpolicy.training.recipes import assign, make_plan
from attnpolicy.training.settings import NetworkSettings
from attnpolicy.training.trainer import Watcher, command, train

CPU = torch.device("cpu")
SMALL = [
    *("frames.height=16", "frames.width=24", "network.channels=[8,8]", "network.hidden=32", "worlds=4", "updates=1"),
    *("replay=2000", "warm_up=100", "explore_steps=1000", "discount=0", "learning_rate=0.003", "target_rate=0.05"),
    *("evaluate_every=1000", "batch=32", "explore_hold=1"),
]
SETS = [word for setting in SMALL for word in ("--set", setting)]


def plan(*assignments):
    return assign(make_plan("quick", describe("Cue-v0")), [*SMALL, *assignments])


class StopAt(Watcher):
    def __init__(self, step):
        self.step, self.event, self.notes, self.first = step, Event(), [], None

    def note(self, text):
        self.notes.append(text)

    def advance(self, step, score):
        self.first = self.first or step
        if step >= self.step:
            self.event.set()


def train_until(step, plan, folder, resume=False):
    watcher = StopAt(step)
    assert not train(plan, folder, CPU, resume=resume, watcher=watcher, stop=watcher.event)
    return watcher


@pytest.fixture(scope="module")
def run(tmp_path_factory, cli):
    folder = tmp_path_factory.mktemp("runs") / "vidéo 图"
    assert "+10.0 over 4 whole games" in cli(
        "train", "quick", "--env", "toys:Cue-v0", "--out", folder, "--steps", 4000, *SETS
    )
    return folder


def test_the_exported_agent_has_learned_the_task(run):
    with open_worlds(describe("Cue-v0"), 4) as worlds:
        played = rollout(attnpolicy.load(run / "policy.onnx"), worlds, [Game(seed) for seed in range(100, 120)])
        assert np.mean([step.score for steps in played for step in steps if step.last]) > 9.5  # random play gets 3.3


@pytest.mark.parametrize(
    "settings",
    [["double=false", "gap_increase=0.5", "network.front_end=none"], ["augment.noise=0.04", "augment.tone=1.2"]],
    ids=str,
)
def test_the_other_options_learn_too(tmp_path, settings):
    train_until(2004, plan(*settings), tmp_path)
    assert np.mean(runs.read_checkpoint(tmp_path)[0].evaluations[-1].scores) >= 9


def test_the_run_is_logged_for_tensorboard(run):
    log = EventAccumulator(str(run)).Reload()
    assert [event.step for event in log.Scalars("evaluation/score")] == [1000, 2000, 3000, 4000]
    scores = [event.value for event in log.Scalars("train/score")]
    assert np.mean(scores[:20]) < 5 < 9 < np.mean(scores[-20:])
    assert log.Scalars("train/mask_area")[-1].value < 0.5


def test_the_policy_file_is_one_plain_graph_that_matches_pytorch(run, tmp_path, cli):
    cli("export", run, "-o", tmp_path / "new" / "cue.onnx")
    [path] = (tmp_path / "new").iterdir()
    assert b".py" not in path.read_bytes() and str(run.parent).encode() not in path.read_bytes()
    assert not [node for node in onnx.load(path).graph.node if "Random" in node.op_type or node.op_type == "Dropout"]
    policy, recipe = attnpolicy.load(path), runs.read_plan(run).recipe
    assert policy.spec.provenance.command == command(runs.read_plan(run), "vidéo 图")
    assert "--set frames.width=24" in policy.spec.provenance.command
    network = QNetwork(recipe.frames, recipe.network, 3)
    load_weights(network, "average", runs.read_checkpoint(run)[1])
    for batch in (1, 3, 8):
        stacks = np.random.default_rng(batch).integers(256, size=(batch, 4, 16, 24), dtype=np.uint8)
        for got, want in zip(policy.model.run(stacks, True)[:2], network(torch.from_numpy(stacks)), strict=True):
            assert got == pytest.approx(want.detach().numpy(), abs=1e-4)
    assert len({policy.episode().act(noise(0)).values.tobytes() for _ in range(20)}) == 1


def test_colour_without_attention_exports_too(tmp_path):
    frames = FrameSpec(height=32, width=32, colour="rgb", stack=1)
    network = QNetwork(frames, NetworkSettings(front_end="none", channels=(4, 4, 4)), 2)
    samples = torch.randint(256, (9, 3, 32, 32), dtype=torch.uint8)
    export_network(network, PolicySpec(frames=frames, actions=("a", "b")), samples, tmp_path / "p.onnx")
    assert attnpolicy.load(tmp_path / "p.onnx").episode().act(noise(0)).values.shape == (2,)


def test_an_export_that_disagrees_is_not_written(tmp_path):
    (tmp_path / "p.onnx").write_text("the old file")
    frames = FrameSpec(height=16, width=16)
    network = QNetwork(frames, NetworkSettings(front_end="none"), actions=2)
    network.register_forward_hook(lambda _, __, outputs: (outputs[0] + 0.001, None))  # which no graph will have
    spec, samples = PolicySpec(frames=frames, actions=("a", "b")), torch.ones((8, 4, 16, 16), dtype=torch.uint8)
    with pytest.raises(ExportError, match=r"differ from PyTorch's by 0\.001"):
        export_network(network, spec, samples, tmp_path / "p.onnx")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("p.onnx", "the old file")]


def test_the_network_sees_frames_times_map():
    torch.manual_seed(0)
    network = QNetwork(FrameSpec(height=16, width=16), NetworkSettings(), 3)
    stacks = torch.randint(256, (2, 4, 16, 16), dtype=torch.uint8)
    values, attention = network(stacks)
    assert 0.1 <= attention.min() < attention.max() <= 1
    masked = network.view(stacks) * attention[:, None]
    assert torch.allclose(network.outputs(network.encoder.grid(masked, None)).squeeze(2), values, atol=1e-5)


def test_resuming_continues_counters_schedules_optimiser_and_target(tmp_path):
    train_until(500, plan("steps=1000"), tmp_path)
    before, saved = runs.read_checkpoint(tmp_path)
    assert before.step == 500 and saved["adam.0.step"] == 101  # one update for each four steps from the 100th

    time.sleep(1)
    watcher = train_until(540, plan("steps=1000"), tmp_path, resume=True)  # too soon for any update
    assert watcher.first == 504 and "do not hold the replay" in watcher.notes[0]
    restored = runs.read_checkpoint(tmp_path)[1]
    assert restored.keys() == saved.keys()
    assert all(torch.equal(restored[name], saved[name]) for name in saved if name != "samples")

    time.sleep(1)  # TensorBoard orders a folder's logs by the second in their names
    assert train(plan("steps=1000"), tmp_path, CPU, resume=True)
    after, tensors = runs.read_checkpoint(tmp_path)
    assert after.step == 1000 and after.games > before.games and tensors["adam.0.step"] == 101 + 91
    log = EventAccumulator(str(tmp_path)).Reload()
    assert {e.step: e.value for e in log.Scalars("train/epsilon")} == pytest.approx({500: 0.5, 540: 0.46, 1000: 0.01})
    assert log.Scalars("train/learning_rate")[-1].value == pytest.approx(0.0003)


def test_a_run_can_start_from_anothers_weights(run, tmp_path):
    tuning = plan("evaluate_every=20").changed(start_from=str(run))
    train_until(40, tuning, tmp_path / "tuned")
    train_until(80, tuning, tmp_path / "tuned", resume=True)
    progress = runs.read_checkpoint(tmp_path / "tuned")[0]
    assert progress.evaluations[0].scores == (10,) * 4  # before any update of its own
    first, second = progress.spec.provenance.command.split(" && ")
    assert "--out 'vidéo 图'" in first and "--start-from 'vidéo 图'" in second
    assert progress.spec.provenance.steps == 4080
    with pytest.raises(InputError, match="its actions"):
        train(assign(tuning, ["network.motion_gain=1"]), tmp_path / "other", CPU)


@pytest.mark.parametrize("front_end", ["fic", "none"])
def test_another_front_end_starts_on_the_inherited_encoder_and_head(run, tmp_path, front_end):
    train_until(8, plan(f"network.front_end={front_end}").changed(start_from=str(run)), tmp_path)
    theirs, ours = (runs.read_checkpoint(folder)[1] for folder in (run, tmp_path))
    for name in (name.removeprefix("online.") for name in ours if name.startswith("online.")):
        assert torch.equal(ours[f"online.{name}"], ours[f"average.{name}"])
        assert name.startswith("front_end.layers") or torch.equal(ours[f"online.{name}"], theirs[f"average.{name}"])


def test_a_seed_repeats_a_run(tmp_path):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        train_until(300, plan().changed(seed=seed), tmp_path / name)
    a, b, c = (runs.read_checkpoint(tmp_path / name)[1]["online.head.out.weight"] for name in "abc")
    assert torch.equal(a, b) and not torch.equal(a, c)


def test_a_kill_loses_nothing_and_ctrl_c_saves(tmp_path, start):
    def saved_step():
        return runs.read_checkpoint(tmp_path)[0].step if (tmp_path / runs.CHECKPOINT).exists() else 0

    def interrupt(number, *arguments):
        began = saved_step()
        with start("train", "quick", "--env", "toys:Cue-v0", "--out", tmp_path, *arguments) as process:
            try:
                while saved_step() < began + 200:  # every read, in the midst of constant writing, must parse
                    assert process.poll() is None, process.stdout.read()
                    time.sleep(0.02)
                with (
                    pytest.raises(InputError, match="Another process"),
                    runs.claim(tmp_path, runs.read_plan(tmp_path), True),
                ):
                    pass
                process.send_signal(number)
                return process.communicate(timeout=60)[0], process.returncode
            finally:
                process.kill()

    interrupt(signal.SIGKILL, *SETS, "--set", "checkpoint_seconds=0", "--seed", 7)
    killed_at = saved_step()
    output, status = interrupt(signal.SIGINT, "--resume")
    assert status == 130 and f"Resuming at step {killed_at:,}" in output and output.endswith("--resume\n")
    assert "--seed 7" in output and not list(tmp_path.glob(".partial*"))


def test_another_run_is_never_overwritten(run, tmp_path):
    contents = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(InputError, match="already holds a run"):
        train(runs.read_plan(run), run, CPU)
    with pytest.raises(InputError, match="batch was 32, not 16"):
        train(assign(runs.read_plan(run), ["batch=16"]), run, CPU, resume=True)
    with pytest.raises(InputError, match="part of the run"):
        export_run(run, run / runs.CHECKPOINT)
    assert {path: path.read_bytes() for path in run.iterdir()} == contents
    (tmp_path / "thesis.txt").touch()
    for resume in (False, True):
        with pytest.raises(InputError, match="not empty"):
            train(plan(), tmp_path, CPU, resume=resume)


def test_a_refused_environment_leaves_no_folder(tmp_path):
    with pytest.raises(InputError, match="not images"):
        train(make_plan("quick", describe("CartPole-v1")), tmp_path / "run", CPU)
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_is_named(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / runs.CHECKPOINT).write_bytes((run / runs.CHECKPOINT).read_bytes()[:-9])
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        export_run(copy, tmp_path / "p.onnx")


def test_divergence_stops_the_run_before_it_is_saved(tmp_path):
    with pytest.raises(InputError, match="diverged"):
        train(plan("env.options.prize=3e38", "clip_rewards=false", "discount=1", "steps=400"), tmp_path, CPU)
    assert not (tmp_path / runs.CHECKPOINT).exists()


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("bach=3", "Did you mean 'batch'"),
        ("batch", "KEY=VALUE"),
        ("batch=many", "batch: Input should be a valid integer"),
        ("learning_rate=NaN", "learning_rate"),
        ("frames.height=30", "multiples of 4"),
        ("replay=10", "replay must hold"),
        ("env.id=Other-v0", "no setting"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        plan(assignment)


def test_settings_are_read_as_people_type_them():
    changed = plan("clip_rewards=False", " batch = 16", "steps=1e6", "frames.resize=pad", "env.options.grey=True")
    recipe = changed.recipe
    assert (recipe.clip_rewards, recipe.batch, recipe.steps, recipe.frames.resize) == (False, 16, 10**6, "pad")
    assert changed.env.options == {"grey": True}


def test_a_replay_that_cannot_fit_is_refused_at_once():
    with pytest.raises(InputError, match="--set replay="):
        QLearner(plan("replay=1e12").recipe, 3, CPU)


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "CONTAINER_LIMITS", [tmp_path / "memory.max", tmp_path / "absent"])
    (tmp_path / "memory.max").write_text("max\n")
    devices.require_memory(CPU, 200_000_000)
    (tmp_path / "memory.max").write_text("100000000\n")
    with pytest.raises(InputError, match=r"needs 0\.2 GB, and the cpu has 0\.1 GB"):
        devices.require_memory(CPU, 200_000_000)


@pytest.mark.parametrize(("present", "auto"), [(True, "cuda"), (False, "cpu")])
def test_auto_takes_a_gpu_if_there_is_one(monkeypatch, present, auto):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: present)
    assert (choose_device("auto").type, choose_device("cpu").type) == (auto, "cpu")
    if not present:
        with pytest.raises(InputError, match="no CUDA GPU"):
            choose_device("cuda")
