"""The layout's rules, and the package as users install it."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from grpc_tools import protoc

from attnpolicy.errors import InputError
from attnpolicy.files import replacing

ROOT = Path(__file__).parents[1]


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ("." * node.level + f"{node.module or ''}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "banned"),
    [
        ("attnpolicy", ("attnpolicy.training", "attnpolicy.serving", "torch")),
        ("serving", ("attnpolicy.training", "torch", "..serving", "..training")),
        ("training", ("attnpolicy.serving", "..serving")),
    ],
)
def test_the_parts_keep_apart(folder, banned):
    found = set(imports(folder))
    assert "attnpolicy.errors.InputError" in found
    assert not [name for name in found if f"{name}.".startswith((*banned, "pickle.", "training", "serving"))]


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("attnpolicy.connect, attnpolicy.connect_async", {"onnxruntime", "gymnasium", "ale_py"}),
        ("attnpolicy.load('pong')", {"torch", "grpc", "ale_py"}),
        ("import attnpolicy.cli, attnpolicy.training.cli, attnpolicy.serving.cli", {"numpy", "torch", "grpc"}),
    ],
)
def test_only_what_is_used_is_imported(code, unwanted):
    script = f"import sys, attnpolicy; {code}; print(*sys.modules)"
    assert not unwanted & set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_stubs_match_the_proto(tmp_path):
    arguments = [f"-Iattnpolicy/_rpc={ROOT / 'protos'}", f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    assert protoc.main(["protoc", *arguments, str(ROOT / "protos" / "policy.proto")]) == 0
    stubs = tmp_path / "attnpolicy" / "_rpc"
    inference = [f"-o{stubs / 'inference.binpb'}", str(ROOT / "protos" / "inference.proto")]
    assert protoc.main(["protoc", arguments[0], *inference]) == 0
    for made in stubs.iterdir():
        assert made.read_bytes() == (ROOT / made.relative_to(tmp_path)).read_bytes(), "run `make protos`"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "file") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
    with pytest.raises(InputError, match="is a folder"), replacing(tmp_path):
        pass


def test_the_demo_runs_from_a_wheel_outside_the_checkout_without_torch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "node_modules", "*.egg-info", "__pycache__")
    )
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "attnpolicy" / "training" / "cli.py").exists()
    (site / "torch.py").write_text("raise SystemExit('the demo imported torch')")
    command, environment = [sys.executable, "-m", "attnpolicy", "demo"], os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    folder = tmp_path / "attnpolicy-report"
    assert done.stdout.endswith(f"Report: {folder / 'report.html'}\n") and done.stderr == ""
    report = json.loads((folder / "report.json").read_text())
    assert min(report["conditions"][0]["returns"]) > 0
    assert all(condition["retention"] > 0.7 for condition in report["conditions"])


def test_files_that_are_written_side_by_side_keep_their_own_contents(tmp_path):
    with replacing(tmp_path / "left.webm") as left, replacing(tmp_path / "right.webm") as right:
        left.write_text("left")
        right.write_text("right")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"left.webm": "left", "right.webm": "right"}
