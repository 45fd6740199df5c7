"""Every recipe, shrunk: what its losses move, that it can be captured, and that it learns, exports and resumes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import noise
from training_toys import CPU, Recording, Stop

import attnpolicy
from attnpolicy.envs import describe, open_worlds
from attnpolicy.local import LocalPolicy
from attnpolicy.rollout import Game, rollout
from attnpolicy.spec import PolicySpec
from attnpolicy.training import cli, runs, trainer
from attnpolicy.training.actor import TorchModel
from attnpolicy.training.export import export_network
from attnpolicy.training.qlearner import QLearner
from attnpolicy.training.recipes import RECIPES, Plan, assign, make_plan

SMALL = [
    *("frames.height=28", "frames.width=36", "network.channels=[8,8]", "network.hidden=32", "network.mask_width=4"),
    *("worlds=4", "updates=1", "batch=16", "replay=2000", "warm_up=64", "explore_steps=500", "evaluation_games=4"),
]
# Each has a kernel in ONNX Runtime's CUDA provider.
ON_CUDA = {
    *("Abs", "Add", "AveragePool", "Cast", "Clip", "Conv", "ConvTranspose", "Div", "Exp", "Gemm", "Log", "MatMul"),
    *("MaxPool", "Pow", "Reciprocal"),
    *("InstanceNormalization", "LayerNormalization", "Mul", "Neg", "ReduceMax", "ReduceMean", "Relu", "Reshape"),
    *("Resize", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze"),
}


def plan(name, *assignments):
    return assign(make_plan(name, describe("Cue-v0")), [*SMALL, *assignments])


def warmed(name, *assignments):
    """A learner that has made a few updates, with the spec that it plays under and its latest steps."""
    torch.manual_seed(0)
    run = plan(name, *assignments)
    learner = QLearner(run.recipe, 3, CPU)
    spec = PolicySpec(frames=run.recipe.frames, actions=tuple("012"), attention=learner.online.front_end is not None)
    with open_worlds(run.env, 4) as worlds:
        actor = LocalPolicy(name, TorchModel(learner.online, spec, 4))
        for steps in rollout(actor, worlds, [Game(seed, epsilon=1) for seed in range(8)]):
            learner.observe(steps, 5)
    return learner, spec, steps


def parts(learner):
    """The learner's weights, under the papers' names for its modules."""
    online, ahead = learner.online, learner.foresight
    encoder = online.encoder
    modules = {"mask": [online.front_end], "encoder": [encoder.embed, encoder.convolutions]}
    modules["head"] = [encoder.dense, online.head]
    if ahead:
        modules |= {"transition": [ahead.transition, ahead.last], "projection": [ahead.projection]}
        modules["predictor"] = [ahead.predictor]
    return {name: [w for module in found if module for w in module.parameters()] for name, found in modules.items()}


def with_gradient(learner):
    assert all(weights.grad is None for weights in learner.average.parameters())
    return {name for name, found in parts(learner).items() if any(w.grad is not None and w.grad.any() for w in found)}


def a_batch(learner):
    return learner.prepare(learner.replay.sample(16))


@pytest.mark.parametrize(
    ("name", "loss", "moved"),
    [
        ("fic", "attended", "mask encoder head"),
        ("doad", "attended", "mask encoder head"),
        ("vadqn", "attended", "mask encoder head"),
        ("vadqn", "raw", "encoder head"),
        ("vadqn", "agreement", "mask encoder head"),
        ("quick", "area", "mask"),
    ],
)
def test_a_q_loss_moves_only_its_modules(name, loss, moved):
    learner = warmed(name, "area_budget=0")[0]
    learner.q_losses(a_batch(learner))[0][loss].backward()
    assert with_gradient(learner) == set(moved.split())
    if name == "vadqn" and loss != "raw":
        assert all(weights.grad.any() for weights in parts(learner)["mask"])  # the filter's mean and variance too


@pytest.mark.parametrize(
    ("name", "setting", "stage", "moved"),
    [
        ("doad", "spr.mask_stages=[1,2]", 1, "mask encoder transition"),
        ("doad", "spr.mask_stages=[1,2]", 2, "mask projection predictor"),
        ("doad", "spr.mask_stages=[2]", 1, "encoder transition"),
        ("doad", "spr.mask_stages=[1]", 2, "projection predictor"),
        ("doad", "spr.two_stage=false", 0, "mask encoder transition projection predictor"),
        ("spr", "spr.projection=0", 0, "encoder transition head predictor"),  # it projects with the head's first layer
    ],
)
def test_the_spr_loss_moves_only_its_stages_modules(name, setting, stage, moved):
    learner = warmed(name, setting)[0]
    learner.learn_ahead(a_batch(learner), [stage])
    assert with_gradient(learner) == set(moved.split())


def test_doad_steps_twice_for_each_update():
    learner = warmed("doad")[0]
    counts = {name: int(learner.optimiser.state[found[0]]["step"]) for name, found in parts(learner).items()}
    assert counts == {"mask": 14, "encoder": 14, "head": 7, "transition": 7, "projection": 7, "predictor": 7}


def test_each_view_learns_from_the_others_target():
    learner = warmed("vadqn", "discount=1")[0]
    drawn, average = learner.replay.sample(16), learner.average
    after = average.view(learner.replay.stacks(drawn.end))
    batch = learner.prepare(drawn)
    for column, attention in enumerate((None, average.attend(after))):
        best = average.outputs(average.encoder.grid(after, attention)).amax(dim=(1, 2))
        assert torch.allclose(batch.target[:, column, 0], drawn.reward + drawn.discount * best)
    attended = learner.online(learner.replay.stacks(drawn.start))[0].gather(1, drawn.action[:, None])
    losses = learner.q_losses(batch._replace(target=torch.stack([attended, attended + 9], dim=1)))[0]
    assert losses["attended"].item() == pytest.approx(0, abs=1e-9) and losses["raw"] > 8


def changes_at(learner, step):
    before = {name: tensor.clone() for name, tensor in learner.tensors().items()}
    learner._maintain(step)
    return {name for name, tensor in learner.tensors().items() if not torch.equal(tensor, before[name])}


def test_a_reset_redraws_the_last_layers_on_schedule_and_never_the_mask():
    learner = warmed("doad")[0]
    assert not changes_at(learner, 19_996) and not changes_at(learner, 20_004) and not changes_at(learner, 100_000)
    changed = changes_at(learner, 80_000)
    layers = {name.rpartition(".")[0] for name in changed if name.startswith(("online", "foresight"))}
    assert layers == {"online.encoder.convolutions.1", "foresight.last", "online.head.out"}
    weights = learner.online.head.out.weight
    assert weights.abs().max().item() == pytest.approx(0.1 / weights.shape[1] ** 0.5, rel=0.01)  # as small as at first
    assert torch.equal(learner.average.head.out.weight, weights)
    assert not any(learner.optimiser.state[weights][moment].any() for moment in ("exp_avg", "exp_avg_sq", "step"))
    ablated = changes_at(warmed("doad", 'reset_parts=["mask"]')[0], 20_000)
    assert {name.split(".")[1] for name in ablated if name.startswith("online")} == {"front_end"}


def test_awakening_clears_the_moments_of_its_units_alone():
    learner = warmed("quick-fic", "awaken_threshold=0")[0]
    dense, out = learner.online.encoder.dense, learner.online.head.out
    for weights in (dense[0].weight, out.weight):
        learner.optimiser.state[weights]["exp_avg"].fill_(1)
    with torch.no_grad():
        dense[1].bias.fill_(10)[5] = -100
    learner._maintain(10_000)
    kept = [unit != 5 for unit in range(32)]
    assert learner.optimiser.state[dense[0].weight]["exp_avg"].any(dim=1).tolist() == kept
    assert learner.optimiser.state[out.weight]["exp_avg"].any(dim=0).tolist() == kept
    assert learner.average.head.out.weight.any(dim=0).tolist() == kept


def test_a_periodic_target_is_copied_whole_and_only_then():
    learner = warmed("dqn")[0]
    assert not changes_at(learner, 9_996) and not torch.equal(
        learner.average.head.out.bias, learner.played.head.out.bias
    )
    learner._maintain(10_000)
    assert all(map(torch.equal, learner.average.parameters(), learner.online.parameters()))


@pytest.mark.parametrize("name", ["quick", "quick-doad", "fic", "doad", "vadqn"])
def test_a_recorded_round_replays_like_the_code_through_resets_and_schedules(name):
    often = ["reset_every=40", "awaken_every=24", "steps=200", "renew_share=1", "augment.tone=1", "augment.noise=0.1"]
    often += ["target_period=16"] if RECIPES[name].target_period else []
    ends = []
    for recorded in (False, True):
        learner, _, steps = warmed(name, *often)
        with Recording() as recording:
            learner._learn()
        if recorded:
            learner._learn = recording.replay
        for step in range(16, 64, 8):
            learner.observe(steps, step)
        ends.append(learner.tensors() | {"priority": learner.replay.priority} | learner.readings)
    torch.testing.assert_close(*ends, rtol=0, atol=0)


# The others export the network of one of these, or differ from it in widths alone.
EXPORTS = [
    [name]
    for name in RECIPES
    if name not in ("ddqn", "sprsr", "rainbow", "quick", "fic-racing") and "unreal" not in name
]
MIXES = [
    ["rainbow", "network.front_end=mask", "frames.colour=rgb"],
    ["quick", "network.atoms=5", "network.noisy=1"],
    ["quick", "network.front_end=foveation", "network.pooled=8"],
]


@pytest.mark.parametrize("recipe", EXPORTS + MIXES, ids=" ".join)
def test_a_recipe_exports_with_its_map_and_runs_wholly_on_cuda(recipe, tmp_path):
    learner, spec, _ = warmed(*recipe)
    assert export_network(learner.played, spec, learner.replay.spread(16), tmp_path / "p.onnx") < 1e-4
    assert {node.op_type for node in onnx.load(tmp_path / "p.onnx").graph.node} <= ON_CUDA
    decision = (
        attnpolicy.load(tmp_path / "p.onnx").episode().act(noise(0), saliency="attention" * spec.attention or None)
    )
    assert decision.values.shape == (3,)
    if spec.attention:
        assert decision.saliency.shape == (36, 48) and decision.saliency.std() > 0


@pytest.mark.parametrize("name", ["fic", "doad", "vadqn"])
def test_a_papers_agent_learns_across_a_resume_and_logs_its_insides(name, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "LOOK_EVERY", 500)
    quickly = ["discount=0", "learning_rate=0.003", "evaluate_every=1600", "network.value_limit=1", "n_step=1"]
    run = plan(name, *quickly, f"spr.steps={int(name == 'doad')}", "augment.shift=0")
    for until in (800, 1604):
        stop = Stop(until)
        trainer.train(run, tmp_path, CPU, resume=True, watcher=stop, stop=stop.event)
    assert np.mean(runs.read_checkpoint(tmp_path)[0].evaluations[-1].scores) >= 9  # random play gets 3.3
    log = EventAccumulator(str(tmp_path)).Reload()
    assert 0 <= log.Scalars("dormant/all")[-1].value < 1 and 0 < log.Scalars("train/mask_area")[-1].value <= 1
    assert (log.Images("mask")[-1].height, log.Images("mask")[-1].width) == (3 * 28, 8 * 36)


def test_a_plan_stored_before_a_setting_existed_keeps_its_meaning():
    stored = {"version": 1, "name": "quick", "seed": 0, "env": {"id": "Cue-v0"}, "recipe": {"network": {"hidden": 8}}}
    recipe = Plan.from_json(json.dumps(stored), "run.json").recipe
    assert (recipe.explore_hold, recipe.played, recipe.network.backbone) == (1, "average", "patches")
    names = [name for name, _ in QLearner(recipe, 3, CPU).online.named_parameters() if "weight" not in name]
    assert [name.removesuffix(".bias") for name in names] == [  # Adam's moments are stored by position
        *("front_end.detect", "front_end.weigh", "encoder", "encoder.convolutions.1", "encoder.dense.0"),
        *("encoder.dense.1", "head.out"),
    ]


def test_the_atari_100k_flag_sets_the_protocol(monkeypatch, tmp_path):
    plans = []
    monkeypatch.setattr(trainer, "train", lambda plan, *_, **__: plans.append(plan) or True)
    monkeypatch.setattr("attnpolicy.training.devices.tune_process", lambda: None)
    cli.train("dqn", "ALE/Boxing-v5", tmp_path, atari_100k=True, assignments=["warm_up=2000"])
    recipe, env = plans[0].recipe, plans[0].env
    assert (recipe.steps, recipe.evaluation_games, recipe.warm_up) == (100_000, 100, 2000)
    assert (env.atari.sticky_actions, env.atari.noop_max, env.atari.frame_skip, env.max_steps) == (0, 30, 4, 27_000)
    with pytest.raises(attnpolicy.InputError, match="is for Atari games"):
        cli.train("dqn", "Cue-v0", tmp_path, atari_100k=True)


def test_recipes_are_listed_and_their_settings_can_be_typed_back(capsys):
    cli.recipes()
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(RECIPES)
    cli.recipes("doad")
    assert assign(make_plan("quick", describe("Cue-v0")), capsys.readouterr().out.split()).recipe == RECIPES["doad"]


def test_every_ablation_in_the_manual_makes_a_learner():
    page = (Path(__file__).parents[1] / "docs" / "methods.md").read_text("utf-8")
    table = page.partition("## Ablations")[2].partition("\n## ")[0]
    commands = [cell.split() for cell in table.split("`")[1::2] if cell.split()[0] in RECIPES]
    assert len(commands) > 15
    for name, *words in commands:
        settings = [word.strip("'") for word in words[1::2]]
        if "unreal" in name:  # test_unreal.py trains these
            assert assign(make_plan(name, describe("Cue-v0")), settings).recipe != RECIPES[name]
        else:
            assert warmed(name, *settings)[0].readings["loss"] > 0


@pytest.mark.parametrize("name", ["pong-fic", "pong-doad", "pong-vadqn", "pong-robust", "freeway", "breakout"])
def test_a_shipped_agent_scores_and_gives_its_map(name):
    policy = attnpolicy.load(name)
    with open_worlds(policy.spec.env.changed(max_steps=400), 1) as worlds:
        *_, [last] = rollout(policy, worlds, [Game(0)])
    assert last.score >= 2  # random play has about -8 in Pong by then, 0 in Freeway and 1 in Breakout
    assert policy.episode().act(last.frame, saliency="attention").saliency.std() > 0
