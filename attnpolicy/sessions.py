"""ONNX Runtime sessions, on the CPU or as captured CUDA graphs."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnpolicy.errors import InputError, UnknownNameError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, when ONNX Runtime is imported

import onnxruntime as ort

MAX_BATCH = 64  # larger batches run in pieces: they are no faster, and ONNX Runtime would keep their memory
CAPTURED_BATCHES = (1, 4, 16, 32, MAX_BATCH)
CUDA = "CUDAExecutionProvider"
CUDA_OPTIONS = {"prefer_nhwc": "1", "use_tf32": "0"}  # TF32 would move values by 0.002, and with them actions

# ONNX Runtime keeps captured graphs for each thread, and other threads' CUDA calls would spoil a capture.
_gpu_thread = ThreadPoolExecutor(1, "attnpolicy-cuda")

log = logging.getLogger("attnpolicy")


def open_session(data: bytes, source: str, threads: int = 1, device: str = "cpu") -> Any:
    """Load a self-contained ONNX model. A GPU that was asked for and does not work is an error."""
    if device not in ("cpu", "cuda"):
        raise UnknownNameError("device", device, ("cpu", "cuda"))
    try:
        session = _session(data, threads, "CPUExecutionProvider", {})
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(f"{source} is not an ONNX model that can be loaded; is the file complete? {error}") from None
    return session if device == "cpu" else _gpu_thread.submit(_cuda_session, data, source, threads).result()


def _session(data: bytes, threads: int, provider: str, settings: dict[str, str]) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.enable_mem_pattern = provider == CUDA  # on a CPU, a block for each size of batch takes 40% more memory
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Weights that claim to be in another file are looked for where there are none.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    options.log_severity_level = 4  # its errors also arrive as exceptions
    return ort.InferenceSession(data, options, providers=[(provider, settings)], enable_fallback=False)


def _cuda_session(data: bytes, source: str, threads: int) -> Any:
    ort.set_default_logger_severity(4)
    try:
        if CUDA not in ort.get_available_providers():
            raise RuntimeError("this build has no CUDA provider")
        with redirect_stdout(StringIO()):  # it prints each library that it does not find
            ort.preload_dlls()
        plain = _session(data, threads, CUDA, CUDA_OPTIONS)
        if plain.get_providers()[0] != CUDA:  # it falls back to the CPU without an error
            raise RuntimeError("its CUDA provider found no GPU, or not the libraries of CUDA and cuDNN")
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot use CUDA: {error}. With an NVIDIA GPU and driver, "
            "pip install 'onnxruntime-gpu[cuda,cudnn]'; otherwise use the device cpu."
        ) from None
    try:
        return CapturedSession(_session(data, threads, CUDA, CUDA_OPTIONS | {"enable_cuda_graph": "1"}), plain, "cuda")
    except Exception as error:
        log.warning("%s runs on the GPU without captured graphs, which is slower: %s", source, error)
        return CapturedSession(None, plain, "cuda")


class _Bound(NamedTuple):
    """One batch size's buffers. A captured graph reads and writes the same addresses on every run."""

    staging: dict[str, NDArray[Any]]
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    binding: Any
    options: Any


class CapturedSession:
    """Pads each batch to the next captured size. Without `capturing`, it only keeps `plain` on the GPU's thread."""

    def __init__(self, capturing: Any, plain: Any, device: str) -> None:
        self._capturing, self._plain, self._device = capturing, plain, device
        self._bound: dict[int, _Bound] = {}
        self.get_providers, self.get_modelmeta = plain.get_providers, plain.get_modelmeta
        for size in CAPTURED_BATCHES if capturing else ():
            self._bound[size] = self._bind(size)

    def _bind(self, size: int) -> _Bound:
        staging = {
            port.name: np.zeros((size, *port.shape[1:]), np.uint8 if port.type == "tensor(uint8)" else np.float32)
            for port in self._plain.get_inputs()
        }
        names = [port.name for port in self._plain.get_outputs()]
        results = dict(zip(names, self._plain.run(names, staging), strict=True))
        inputs, outputs = (
            {name: ort.OrtValue.ortvalue_from_numpy(array.copy(), self._device) for name, array in arrays.items()}
            for arrays in (staging, results)
        )
        binding, options = self._capturing.io_binding(), ort.RunOptions()
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in outputs.items():
            binding.bind_ortvalue_output(name, value)
        options.add_run_config_entry("gpu_graph_id", str(size))
        self._capturing.run_with_iobinding(binding, options)  # the first run captures
        return _Bound(staging, inputs, outputs, binding, options)

    def run(self, names: list[str], feeds: dict[str, NDArray[Any]]) -> Any:
        return _gpu_thread.submit(self._replay if self._bound else self._plain.run, names, feeds).result()

    def _replay(self, names: list[str], feeds: dict[str, NDArray[Any]]) -> list[NDArray[Any]]:
        count = len(feeds["observation"])
        bound = self._bound[min(size for size in self._bound if size >= count)]
        for name, feed in feeds.items():
            bound.staging[name][:count] = feed
            bound.inputs[name].update_inplace(bound.staging[name])
        self._capturing.run_with_iobinding(bound.binding, bound.options)
        return [bound.outputs[name].numpy()[:count].copy() for name in names]
