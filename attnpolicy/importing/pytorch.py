"""A PyTorch module as a policy file. This is the only import that needs PyTorch."""

import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from attnpolicy.errors import InputError

from .convert import Imported, Origin, convert
from .feeding import Arrays, Port, find_feed
from .hints import Hints

OPSET = 18


def import_torch(
    module: Any,
    output: str | os.PathLike[str],
    *,
    input_shape: Sequence[int],
    state_size: int = 0,
    **options: object,
) -> Imported:
    """Write a `torch.nn.Module` as a policy file. The options are those of `attnpolicy import`.

    The module takes a float batch of images, each of `input_shape`, and returns Q-values or logits. With a
    `state_size`, it also takes a state, [batch, state_size], and returns the values and the next state.
    """
    if missing := [name for name in ("torch", "onnxscript") if find_spec(name) is None]:
        raise InputError(f"Importing a PyTorch module needs {' and '.join(missing)}: pip install {' '.join(missing)}")
    torch, name = import_module("torch"), type(module).__name__
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Pass the network, a torch.nn.Module, with its weights loaded, and not a {name}.")
    hints = Hints.read(options | {"input_shape": input_shape})
    shape = hints.input_shape or ()
    ports = [Port("pixels", np.dtype(np.float32), shape if len(shape) > 3 and shape[0] == 1 else (1, *shape))]
    hints = hints.changed(input_shape=None)
    if hints.pixel_range is None:
        find_feed(ports[0], hints)  # asks for it, before the slow part
    if state_size:
        ports.append(Port("state", np.dtype(np.float32), (1, state_size)))
        hints = hints.changed(state={"state": "output1"})
    like = next((weight for weight in module.parameters() if weight.is_floating_point()), torch.zeros(()))

    def tensors(inputs: Arrays) -> tuple[Any, ...]:
        return tuple(torch.from_numpy(inputs[port.name].copy()).to(like) for port in ports)

    def run(inputs: Arrays) -> Arrays:
        try:
            with torch.no_grad():
                result = module(*tensors(inputs))
        except Exception as error:
            raise InputError(f"{name} does not run on {' and '.join(map(str, ports))}: {error!r}") from error
        results = result if isinstance(result, tuple | list) else [result]
        if not all(map(torch.is_tensor, results)):
            raise InputError(f"{name} must return tensors. Wrap it in a module that returns its Q-values or logits.")
        return {f"output{at}": each.detach().cpu().numpy() for at, each in enumerate(results)}

    with _evaluating(module):
        example = {port.name: port.filled(0) for port in ports}
        model = _export(torch, module, tensors(example), list(example), list(run(example)))
        facts: dict[str, Any] = {"imported_from": name, "format": "PyTorch"}
        origin = Origin(name, f"attnpolicy.importing.import_torch({name})", facts)
        return convert(model, Path(output).expanduser(), hints, origin, truth=run)


@contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Switch off dropout and exploration noise for a while: the caller may go on training."""
    modes = [(part, part.training) for part in module.modules()]
    try:
        module.eval()
        yield
    finally:
        for part, training in modes:
            part.training = training


def _export(torch: Any, module: Any, example: tuple[Any, ...], inputs: list[str], outputs: list[str]) -> Any:
    """At a batch of 1, which every module takes. It is freed afterwards, like that of any ONNX file."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                example,
                input_names=inputs,
                output_names=outputs,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot export {type(module).__name__} to ONNX: {cause}") from error
    return program.model_proto
