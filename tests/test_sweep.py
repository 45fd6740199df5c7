"""Sweep files, the figures of a sweep, and whole sweeps of a toy."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cluster_toys import dask_cluster, stalled
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st
from robustness_toys import status_of
from scipy.stats import trim_mean

import attnpolicy
from attnpolicy import InputError
from attnpolicy.jobs.pool import Processes, Room
from attnpolicy.robustness.scores import human_normalised, rom_id
from attnpolicy.training import sweep as sweeping
from attnpolicy.training.sweep import run_sweep
from attnpolicy.training.sweep_files import read_sweep, shipped
from attnpolicy.training.sweep_page import Axis, render, table
from attnpolicy.training.sweep_results import Result, read_result, write_result
from attnpolicy.training.sweep_summary import Summary, summarise

ROOT = Path(__file__).parents[1]
TWO = 'recipes = ["quick", "dqn"]\ngames = ["ALE/Pong-v5", "ALE/Boxing-v5"]\n'
TOY = """
games = "Lamps-v0"
seeds = 1
recipes = "quick"

[set]
steps = 600
frames = { height = 16, width = 24 }
network = { channels = [8, 8], hidden = 32, front_end = "none" }
worlds = 4
updates = 1
replay = 200
warm_up = 100
explore_steps = 300
explore_hold = 1
discount = 0
learning_rate = 0.003
target_rate = 0.1
evaluate_every = 300
"""


@pytest.fixture
def written(tmp_path):
    def written(text, **options):
        (tmp_path / "mine.toml").write_text(text, encoding="utf-8")
        return read_sweep(tmp_path / "mine.toml", **options)

    return written


def finished(run, score):
    scores = (score - 1, score + 1)
    return Result(plan=run.plan, finished=True, step=100, training={50: 0, 100: score}, evaluations={100: scores})


def test_the_shipped_sweeps_are_valid_and_their_agents_differ():
    page = (ROOT / "docs" / "sweeps.md").read_text("utf-8")
    for name in shipped():
        runs = read_sweep(name, seeds=1).runs
        assert len({run.plan.changed(name="").model_dump_json() for run in runs}) == len(runs) and f"`{name}`" in page
    runs = read_sweep("atari-100k").runs
    assert len({rom_id(run.game) for run in runs} - {None}) == 26 and len(runs) == 26 * 4 * 5
    assert {(r.plan.recipe.steps, r.plan.recipe.evaluation_games, r.plan.env.atari.sticky_actions) for r in runs} == {
        (100_000, 100, 0)
    }


def test_the_manuals_sweep_is_valid(written):
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "sweeps.md").read_text("utf-8"), re.S)[1]
    assert len(written(text).runs) == 4 * 2 * 5


def test_a_variants_settings_come_after_the_files_and_before_those_that_are_typed(written):
    text = """atari_100k = true\ngames = ["ALE/Pong-v5"]\nseeds = [7, 3]\nset = ["steps=5000", "batch=8", "n_step=2"]
        [[variants]]\nname = "v"\nrecipe = "quick"\nset = { batch = 16, n_step = 3, network.hidden = 64 }"""
    first, second = (run.plan for run in written(text, assignments=["n_step=4"]).runs)
    recipe = first.recipe
    assert (recipe.replay, recipe.steps, recipe.batch, recipe.n_step, recipe.network.hidden) == (10**5, 5000, 16, 4, 64)
    assert (first.seed, second) == (7, first.changed(seed=3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs agents and games"),
        (TWO + "seed = 3", "Did you mean 'seeds'"),
        (TWO + "seeds = 0", "seeds is a count"),
        (TWO + "seeds = true", "seeds is a count"),
        (TWO + "seeds = [1, 1]", "Two seeds"),
        (TWO + "seeds = 9000", "at most"),
        (TWO + "runs_per_gpu = 0", "1 to 64"),
        (TWO + "version = 2", "Upgrade"),
        (TWO + "set = ['bach=3']", "quick: There is no setting 'bach'"),
        (TWO + "set = { steps = 2025-01-01 }", "a setting is a number"),
        (TWO + "set = ['evaluation_games=0']", "evaluation_games"),
        (TWO + "[variants]\nname = 'a'", "double brackets"),
        (TWO + "[[variants]]\nname = 'a'", "variant 1: recipe"),
        (TWO + "[[variants]]\nname = 'a'\nrecipe = 'quick'\nseeds = 2", "Move it above"),
        (TWO + "[[variants]]\nname = 'DQN!'\nrecipe = 'quick'", "Two agents"),
        ("recipes = ['quik']\ngames = ['Lamps-v0']", "Did you mean 'quick'"),
        ("recipes = ['quick']\ngames = ['Lamps-v0']\natari_100k = true", "is not one"),
        ("recipes = ['quick']\ngames = ['this:Lamps-v0']", "pass --import this"),
    ],
)
def test_a_mistake_in_a_file_is_named(written, text, message):
    with pytest.raises(InputError, match=message):
        written(text)


def test_the_iqm_pools_all_runs_and_a_worse_agent_is_told_apart(written):
    sweep, rng = written(TWO + "seeds = 6"), np.random.default_rng(0)
    scores = [rng.normal(10 if run.agent == "quick" else 0) for run in sweep.runs]
    summary = summarise(sweep, [(run, finished(run, s), None) for run, s in zip(sweep.runs, scores, strict=True)])
    for agent in summary.agents:
        own = [
            human_normalised(r.game, [s])[0] for r, s in zip(sweep.runs, scores, strict=True) if r.agent == agent.name
        ]
        assert agent.iqm == pytest.approx(trim_mean(own, 0.25)) and agent.interval[0] < agent.iqm < agent.interval[1]
        assert [point.step for point in agent.training] == [50, 100]
        assert agent.training[-1].figure == pytest.approx(agent.iqm)
    assert summary.agents[0].p_value is None and summary.agents[1].p_value < 0.001 and not summary.notes
    assert Summary.from_json(summary.model_dump_json(), "") == summary


def test_an_agent_that_lacks_a_game_gets_no_iqm_and_names_stay_text(written):
    sweep = written(TWO + "[[variants]]\nname = '../<b>'\nrecipe = 'fic'")
    lacking = ("../<b>", "ALE/Boxing-v5")
    outcomes = [
        (run, Result(plan=run.plan), "<i>") if run[:2] == lacking else (run, finished(run, 1), None)
        for run in sweep.runs
    ]
    summary = summarise(sweep, outcomes)
    assert [agent.iqm is None for agent in summary.agents] == [False, False, True] and len(summary.missing) == 3
    page = render(summary)
    assert "not complete" in page and "<b>" not in page and "<i>" not in page and page.count("<figure>") == 3
    assert ".." not in str(sweep.runs[2].folder)


def test_games_without_human_scores_are_not_pooled(written):
    sweep = written("recipes = ['quick']\ngames = ['Lamps-v0', 'Cue-v0']")
    summary = summarise(sweep, [(run, finished(run, 100 ** (run.game == "Cue-v0")), None) for run in sweep.runs])
    assert summary.agents[0].iqm is None and "no human scores" in render(summary)
    assert [line.split()[:2] for line in table(summary)[2:]] == [["Lamps-v0", "1.00"], ["Cue-v0", "100.0"]]


@given(st.lists(st.floats(-1e9, 1e9), min_size=1))
def test_an_axis_spans_its_values_with_a_few_ticks(values):
    axis = Axis.over(values, 0, 100)
    assert 2 <= len(axis.ticks) <= 8 and all(0 <= axis.place(value) <= 100 for value in values)


def test_a_folder_with_other_work_is_refused_before_any_training(written, tmp_path):
    sweep, out = written(TOY), tmp_path / "out"
    [run] = sweep.runs
    write_result(out / run.folder, finished(run, 3), {"../policy.onnx": b"kept"})
    with pytest.raises(InputError, match="steps was 600, not 700"):
        run_sweep(written(TOY, assignments=["steps=700"]), out)
    with FileLock(out / ".lock"), pytest.raises(InputError, match="Another sweep"):
        run_sweep(sweep, out)
    (out / run.folder / "result.json").unlink()
    with pytest.raises(InputError, match="no sweep made"):
        run_sweep(sweep, out)
    with pytest.raises(InputError, match="cannot make Lumps-v0"):
        run_sweep(written(TOY, games=["Lumps-v0"]), out)
    assert (out / run.folder / "policy.onnx").read_bytes() == b"kept"


def test_gpus_are_asked_for_only_where_there_are_some(written, tmp_path, monkeypatch):
    asked = []

    def run(pool, errands, code, per_gpu):
        asked.append((pool.room(), per_gpu, {errand.job().device for errand in errands}))
        yield from ()

    monkeypatch.setattr(Processes, "run", run)
    sweep = written(TOY, runs_per_gpu=3)
    for gpus, device in ((2, "auto"), (2, "cpu"), (0, "auto")):
        monkeypatch.setattr(sweeping, "_own_gpus", lambda gpus=gpus: gpus)
        run_sweep(sweep, tmp_path, device=device)
    assert asked == [(Room(6, 2), 3, {"cuda"}), (Room(1, 0), 0, {"cpu"}), (Room(1, 0), 0, {"cpu"})]
    with pytest.raises(InputError, match="no GPU"):
        run_sweep(sweep, tmp_path, device="cuda")


def test_a_sweep_learns_outlives_a_failed_run_and_skips_what_is_done(written, tmp_path, capsys):
    good, _ = written(TOY + "[[variants]]\nname = 'huge'\nrecipe = 'quick'\nset = 'replay=1000000000000'").runs
    words = "sweep", tmp_path / "mine.toml", "--out", tmp_path, "--device", "cpu"
    assert status_of(*words) == 1
    assert "huge on Lamps-v0, seed 0: On a worker: The replay needs" in capsys.readouterr().out
    summary = json.loads((tmp_path / "sweep.json").read_text())
    cell = summary["agents"][0]["games"]["Lamps-v0"]
    assert summary["version"] == 1 and [run["agent"] for run in summary["missing"]] == ["huge"]
    assert [point["step"] for point in cell["evaluations"]] == [300, 600] and cell["training"][-1]["step"] == 600
    assert cell["training"][0]["figure"] < 5 < cell["mean"]  # random play gets 3
    policy = tmp_path / good.folder / "policy.onnx"
    assert attnpolicy.load(policy).spec.provenance.steps == 600
    made = policy.stat().st_mtime_ns
    written(TOY)
    assert status_of(*words) == 0 and policy.stat().st_mtime_ns == made
    assert (
        "1 of 1 runs are done" in capsys.readouterr().out
        and "not complete" not in (tmp_path / "sweep.html").read_text()
    )


def test_a_run_whose_dask_worker_is_killed_goes_on_from_its_checkpoint(written, tmp_path, monkeypatch):
    monkeypatch.setattr(sweeping, "BACKUP_SECONDS", 0)
    # The stall comes at step 260, when the run has outgrown its replay and has sent checkpoints home.
    sweep = written(TOY, assignments=["checkpoint_seconds=0", "steps=300", "env.options.stall_at_step=65"])
    [run], one = sweep.runs, ("--nthreads", "1")
    with dask_cluster(tmp_path, one, one) as (file, workers, _), ThreadPoolExecutor() as threads:
        running = threads.submit(run_sweep, sweep, tmp_path / "out", cluster=file)
        workers[stalled(tmp_path / "stalled")[1]].kill()
        summary = running.result(240)
    result = read_result(tmp_path / "out" / run.folder, run.plan)
    assert (result.finished, result.step, result.resumed, list(result.evaluations)) == (True, 300, 1, [300])
    assert min(result.training) < 100 and len(summary.agents[0].games["Lamps-v0"].runs) == 1
    assert not summary.missing and "went on from a checkpoint" in summary.notes[-1]
