"""The run folder: `run.json`, one checkpoint, TensorBoard logs and, in the end, `policy.onnx`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from attnpolicy.errors import InputError
from attnpolicy.files import PARTIAL_PREFIX, write_bytes, write_text
from attnpolicy.importing.graphs import as_one_file
from attnpolicy.spec import PolicySpec, Provenance, Settings, Stored

from .locks import LOCK, holding
from .recipes import AnyRecipe, Plan, differences

PLAN, CHECKPOINT, POLICY = "run.json", "checkpoint.safetensors", "policy.onnx"
SALIENCY = "saliency.onnx"  # a copy of `network.saliency_model`


class Evaluation(Settings):
    step: int
    seconds: float
    scores: tuple[float, ...]


class Progress(Stored):
    """What a checkpoint holds besides tensors."""

    spec: PolicySpec
    parent: Provenance | None = None  # of the weights that the run began with
    step: int = 0
    games: int = 0
    seconds: float = 0
    evaluations: tuple[Evaluation, ...] = ()


def read_plan(folder: Path) -> Plan:
    if not (folder / PLAN).is_file():
        raise InputError(f"{folder} holds no run: it has no {PLAN}. Name a folder that `attnpolicy train` made.")
    return Plan.from_json((folder / PLAN).read_bytes(), str(folder / PLAN))


def kept_recipe(folder: Path, plan: Plan) -> AnyRecipe:
    """The plan's recipe, on the folder's own copy of its saliency model once there is one."""
    if plan.recipe.network.saliency_model and (folder / SALIENCY).exists():
        return plan.recipe.changed(network=plan.recipe.network.changed(saliency_model=str(folder / SALIENCY)))
    return plan.recipe


def check_folder(folder: Path, plan: Plan, resume: bool) -> None:
    """Refuse a folder that holds anything but, when resuming, this same run."""
    if resume and (folder / PLAN).exists():
        stored = read_plan(folder)
        if changes := differences(stored.changed(recipe=stored.recipe.changed(steps=plan.recipe.steps)), plan):
            raise InputError(f"{folder} holds a run with other settings: {changes}. Only --steps may change.")
    elif (folder / PLAN).exists():
        raise InputError(f"{folder} already holds a run. Pass --resume to continue it, or choose another --out.")
    elif folder.is_file() or any(p.name != LOCK and not p.name.startswith(PARTIAL_PREFIX) for p in folder.glob("*")):
        raise InputError(f"{folder} is not empty, and holds no run. Choose a new or empty folder for --out.")


@contextmanager
def claim(folder: Path, plan: Plan, resume: bool) -> Iterator[None]:
    """Hold the folder for this process, and record the plan in it."""
    with holding(folder, "Another process is training"):
        check_folder(folder, plan, resume)
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            leftover.unlink()
        write_text(folder / PLAN, plan.model_dump_json(indent=2) + "\n")
        if (named := plan.recipe.network.saliency_model) and not (folder / SALIENCY).exists():
            write_bytes(folder / SALIENCY, as_one_file(Path(named).expanduser()))
        yield


def write_checkpoint(folder: Path, progress: Progress, tensors: dict[str, Tensor]) -> None:
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(folder / CHECKPOINT, save(on_cpu, {"progress": progress.model_dump_json()}))


def read_checkpoint(folder: Path) -> tuple[Progress, dict[str, Tensor]]:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise InputError(f"{folder} has no checkpoint yet. Let it train for longer, with --resume if it stopped.")
    try:
        with safe_open(path, "pt") as file:
            progress = Progress.from_json((file.metadata() or {}).get("progress", ""), str(path))
            return progress, {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or start a new run.") from None
