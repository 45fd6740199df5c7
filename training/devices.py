"""Choosing a device and getting the most from it."""

import ctypes
import os
import platform
from collections.abc import Callable
from pathlib import Path

import torch

from attnpolicy.errors import InputError, UnknownNameError

from .settings import DEVICES

CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]


def choose_device(name: str) -> torch.device:
    """`auto` is the GPU if there is one. A GPU that was asked for and is absent is an error."""
    if name not in DEVICES:
        raise UnknownNameError("device", name, DEVICES)
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError(f"PyTorch {torch.__version__} finds no CUDA GPU. Install a CUDA build, or pass --device cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def require_memory(device: torch.device, needed: int) -> None:
    """Refuse a replay that cannot fit, before hours are spent filling it."""
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[0]
    elif hasattr(os, "sysconf"):
        room = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
        room = min([room, *(int(limit) for limit in limits if limit != "max")])
    else:
        return  # Windows commits memory when it is allocated, and refuses then
    if needed > 0.9 * room:
        raise InputError(
            f"The replay needs {needed / 1e9:.1f} GB, and the {device.type} has {room / 1e9:.1f} GB. "
            "Shrink it with --set replay=STEPS."
        )


def tune_process() -> None:
    """Process-wide settings that speed training up."""
    torch.set_flush_denormal(True)  # Adam's moments decay into denormals, which are slow
    torch.set_float32_matmul_precision("high" if torch.cuda.is_available() else "highest")
    torch.backends.cudnn.benchmark = True  # shapes never change
    if platform.libc_ver()[0] == "glibc":
        # Keep batch-sized blocks, instead of returning them to the system after every operation.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def captured(work: Callable[[], None], device: torch.device, network: torch.nn.Module) -> Callable[[], None]:
    """On a GPU, replay `work` as a CUDA graph. It must read and write the same tensors on every call."""
    if device.type != "cuda" or any(getattr(part, "on_host", False) for part in network.modules()):
        return work
    graph, side, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), 0

    def call() -> None:
        nonlocal calls
        calls += 1
        if calls < 3:  # libraries set themselves up in the first calls, which capture forbids
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                work()
            torch.cuda.current_stream().wait_stream(side)
            return
        if calls == 3:
            with torch.cuda.graph(graph):
                work()
        graph.replay()

    return call
