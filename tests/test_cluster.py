"""Jobs in local processes and on a real Dask cluster, and robustness tests that are shared among them."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from cluster_toys import Asking, dask_cluster, speckled, stalled, until
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from robustness_toys import cue, status_of
from toys import CUE_SPEC, Recorder, serving

import attnpolicy
from attnpolicy import AttnPolicyError, InputError, UnavailableError
from attnpolicy.jobs import cluster, pool
from attnpolicy.jobs.code import Code
from attnpolicy.jobs.pool import open_pool
from attnpolicy.model import Carried, Outputs
from attnpolicy.robustness import playing
from attnpolicy.robustness.crew import Player
from attnpolicy.robustness.harness import run_suite
from attnpolicy.robustness.perturbations import make
from attnpolicy.robustness.steady import Steady, steadied
from attnpolicy.robustness.suites import condition
from attnpolicy.spec import METADATA_KEY, EnvSpec

TOYS = Code.of(["cluster_toys"])
LAMPS = EnvSpec(id="Lamps-v0")
ONE_THREAD = ("--nthreads", "1")


def figures(report):
    return report.model_dump(exclude={"seconds"})


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_way_that_a_job_ends_is_told_and_none_stops_the_others(monkeypatch):
    monkeypatch.setattr(pool, "ATTEMPTS", 2)
    errands, notes = [Asking(kind) for kind in ("crash", "refuse", "fail", "finish")], []
    with open_pool(2, None, notes.append) as processes:
        crashed, refused, failed, finished = map(dict(processes.run(errands, TOYS)).__getitem__, errands)
    assert "lost 2 times" in str(crashed) and "status 7" in notes[0] and finished is None
    assert isinstance(refused, InputError) and str(refused).endswith("first line\nsecond line")
    assert type(failed) is AttnPolicyError and "KeyError" in str(failed) and "cluster_toys.py" in str(failed)
    assert [len(errand.heard) for errand in errands] == [2, 1, 1, 1]
    assert not any(Path(scratch).exists() for errand in errands for scratch in errand.heard)


def test_jobs_are_spread_over_the_gpus_that_are_visible(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    errands = [Asking("gpu", tmp_path) for _ in range(3)]
    with open_pool(3, None, print, gpus=2) as processes:
        assert not any(error for _, error in processes.run(errands, TOYS, per_gpu=2))
    assert sorted(errand.heard[0] for errand in errands) == ["2", "5", "5"]


@given(st.integers(1, 64), st.integers(1, 16))
def test_just_so_many_shares_fit_the_gpus_and_leave_them_whole(per_gpu, gpus):
    share, free, taken = cluster.gpu_share(per_gpu), float(gpus), 0
    while free >= share:
        free, taken = free - share, taken + 1
    assert taken == per_gpu * gpus and sum([share] * taken, free) == gpus


def test_a_workers_own_copy_of_a_module_must_be_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert "cluster_toys.py" in TOYS.sources and not any("numpy" in name for name in TOYS.sources)
    with pytest.raises(InputError, match="is not the cluster_toys that this command began with"):
        TOYS.changed(digests={"cluster_toys": "0"}).load(tmp_path)


@pytest.fixture
def knife_edge(tmp_path):
    """A policy whose actions are tied, but for a millionth that depends on the batch's size, as rounding does."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        edge (uint8[B, 4, 12, 12] observation) => (float[B, 3] values)
        <float[3] turns = {1, 2, 3}, float tiny = {0.000001}, int64[1] one = {1}> {
            rows = Shape <end = 1> (observation)
            size = Cast <to = 1> (rows)
            angles = Mul (size, turns)
            waves = Sin (angles)
            errors = Mul (waves, tiny)
            column = Concat <axis = 0> (rows, one)
            values = Expand (errors, column)
        }""")
    onnx.helper.set_model_props(model, {METADATA_KEY: CUE_SPEC.changed(attention=False).model_dump_json()})
    onnx.save(model, tmp_path / "edge.onnx")
    return tmp_path / "edge.onnx"


def test_returns_that_rounding_decides_are_the_same_with_any_batches_and_workers(knife_edge, monkeypatch):
    def returns(**way):
        report = run_suite(knife_edge, perturb="gaussian_noise=0.1", env=LAMPS, episodes=9, cases=0, **way)
        return [result.returns for result in report.conditions]

    alone = returns(worlds=1)
    assert alone == returns(worlds=12) == returns(worlds=5, workers=2)
    monkeypatch.setattr(playing, "steadied", lambda policy: policy)
    assert returns(worlds=1) == alone != returns(worlds=12)


@given(st.integers(0, 100), st.integers(2, 9), st.booleans())
def test_a_steady_model_acts_as_if_each_row_were_alone(seed, rows, recurrent):
    class Shaky:
        spec, version = CUE_SPEC, ""

        def run(self, observations, attention=False, carried=None):
            values = observations[:, 0, 0, :3] + np.float32(1e-5) * np.roll([2, 1, 0], len(observations))
            return Outputs(values, None, carried and carried.state + values)

    stacks = np.random.default_rng(seed).integers(2, size=(rows, 4, 12, 12), dtype=np.uint8)
    carried = Carried(np.ones((rows, 3)), np.zeros(rows)) if recurrent else None
    alone = np.concatenate([Shaky().run(stack[None]).values for stack in stacks])
    outputs = Steady(Shaky()).run(stacks, False, carried)
    assert (outputs.values.argmax(axis=1) == alone.argmax(axis=1)).all()
    assert (outputs.state == 1 + alone).all() if recurrent else outputs.state is None


def test_the_callers_policy_is_left_as_it_was(cue_file):
    policy = attnpolicy.load(cue_file)
    assert isinstance(steadied(policy).model, Steady) and not isinstance(policy.model, Steady)


def test_workers_started_after_grpc_was_used_test_a_served_policy():
    options = {"perturb": speckled, "env": LAMPS, "episodes": 5, "cases": 0}
    with serving({"m": Recorder()}) as address:
        name = f"grpc://{address}/m"
        assert figures(run_suite(name, **options)) == figures(run_suite(name, workers=2, **options))
        with pytest.raises(InputError, match="this test began with 0"):
            Player(name=name, version="0").open()


def test_an_interrupted_test_stops_its_workers_and_goes_on_with_any_number(cue_file, tmp_path, monkeypatch, start):
    monkeypatch.setenv("LAMPS", str(tmp_path))
    words = ["test", cue_file, "--env", "cluster_toys:Lamps-v0", "--transfer", "stall_at_seed=4", "--episodes", "6"]
    words += ["--worlds", "1", "--cases", "0"]
    with start(*words, "--workers", "2", "--out", tmp_path / "cut") as command:
        job, _ = stalled(tmp_path / "stalled")
        until((tmp_path / "cut" / "unfinished.jsonl").exists)
        command.send_signal(signal.SIGINT)
        output = command.communicate(timeout=120)[0]
    assert "goes on from there" in output and "Traceback" not in output and gone(job)
    reports = []
    for folder in (tmp_path / "cut", tmp_path / "whole"):
        assert status_of(*words, "--out", folder) == 0
        reports.append(json.loads((folder / "report.json").read_text())["conditions"])
    assert reports[0] == reports[1]


def test_a_script_that_lacks_the_main_guard_is_told_so(cue_file, tmp_path):
    (tmp_path / "rig.py").write_text(
        "from attnpolicy.robustness.harness import run_suite\nimport cluster_toys\n"
        "def glare(frame, rng): return frame\n"
        f"run_suite({str(cue_file)!r}, perturb=glare, env='Lamps-v0', episodes=1, workers=2)"
    )
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run([sys.executable, "rig.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 1 and "put the call under `if __name__ == '__main__':`" in done.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "1 to 1,024"),
        ({"workers": 2, "cluster": "tcp://127.0.0.1:1"}, "not both"),
        ({"workers": 2, "frames": "drive.mp4"}, "recording is tested in one process"),
        ({"workers": 2, "watch": print}, "cannot see"),
        ({"workers": 2, "perturb": lambda frame, rng: frame}, "top level of a module"),
        ({"workers": 2, "policy": cue()}, "Pass the policy's name"),
        ({"cluster": " "}, "takes a Dask scheduler's address"),
        ({"cluster": "absent.json"}, "no scheduler file"),
    ],
)
def test_what_workers_cannot_do_is_refused(cue_file, options, message):
    with pytest.raises(InputError, match=message):
        run_suite(**{"policy": cue_file} | options)


def test_a_missing_extra_is_named(cue_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"pip install '\.\[cluster\]'"):
        run_suite(cue_file, cluster="tcp://127.0.0.1:1")


def test_a_killed_dask_worker_loses_no_game_and_counts_none_twice(cue_file, tmp_path):
    pictures = tmp_path / "rooms"
    pictures.mkdir()
    Image.fromarray(np.random.default_rng(0).integers(90, size=(24, 24, 3), dtype=np.uint8)).save(pictures / "a.png")
    env = LAMPS.changed(options={"stall_at_seed": 7})
    options = {"perturb": [speckled, make("background", 1, path=pictures)], "env": env, "episodes": 10, "worlds": 1}
    expected = run_suite(cue_file, cases=0, **options)
    policy = attnpolicy.load(cue_file)
    with dask_cluster(tmp_path, ONE_THREAD, ONE_THREAD) as (file, workers, _), ThreadPoolExecutor() as threads:
        address = json.loads(Path(file).read_text())["address"]
        testing = threads.submit(run_suite, policy, cases=0, cluster=address, **options)
        job, worker = stalled(tmp_path / "stalled")
        cue_file.unlink()  # the job that starts again can read neither from a disk
        pictures.rename(tmp_path / "elsewhere")
        workers[worker].kill()
        assert figures(testing.result(120)) == figures(expected)
        until(lambda: gone(job))
        assert Counter((tmp_path / "seeds").read_text().split()) == {str(seed): 4 + (seed == 7) for seed in range(10)}

        # The worker that is left has no copy of this function's module.
        options = {"perturb": condition(make("fog"), {"level": 90}), "env": "Lamps-v0", "episodes": 3}
        name = "cluster_toys:brightest"
        assert figures(run_suite(name, cluster=file, cases=0, **options)) == figures(
            run_suite(name, cases=0, **options)
        )


def test_dask_shares_gpus_stops_unwanted_jobs_and_tells_when_it_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    (tmp_path / "held").mkdir()
    gpu_worker = ("--nthreads", "4", "--resources", "GPU=1")
    with (
        dask_cluster(tmp_path, gpu_worker) as (file, workers, scheduler),
        open_pool(None, file, print, patience=0) as dask,
    ):
        assert dask.room() == (4, 1)
        errands = [Asking("gpu", tmp_path / "held") for _ in range(3)]
        assert not any(error for _, error in dask.run(errands, TOYS, per_gpu=3))
        assert [errand.heard for errand in errands] == [["3"]] * 3

        endings = dask.run([Asking("stall", tmp_path / "stalled"), Asking("finish")], TOYS)
        assert next(endings)[1] is None
        job, worker = stalled(tmp_path / "stalled")
        endings.close()
        until(lambda: gone(job))

        workers[worker].kill()
        with pytest.raises(UnavailableError, match="no workers"):
            list(dask.run([Asking("finish")], TOYS))
        scheduler.kill()
        with pytest.raises(UnavailableError, match="is gone"):
            list(dask.run([Asking("finish")], TOYS))
