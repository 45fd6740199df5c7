"""A Stable-Baselines3 zip as an ONNX graph of its deterministic policy, from the zip's JSON and tensors alone."""

import base64
import json
import pickletools
import re
import zlib
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from onnx import ModelProto, TensorProto, helper

from attnpolicy.errors import InputError
from attnpolicy.frames import Floats

from .hints import Hints
from .tensors import member, read_tensors
from .wrapping import Builder

MAX_JSON = 2**28  # bytes; it holds the last observation of every training environment
OPSET, IR_VERSION = 20, 9
NATURE_STRIDES = {"cnn.0": 4, "cnn.2": 2, "cnn.4": 1}
EXTRACTORS = tuple(f"stable_baselines3.common.torch_layers.{name}" for name in ("NatureCNN", "FlattenExtractor"))
ACTIVATIONS = {  # ONNX's defaults are PyTorch's
    "ELU": "Elu",
    "GELU": "Gelu",
    "Hardswish": "HardSwish",
    "LeakyReLU": "LeakyRelu",
    "Mish": "Mish",
    "ReLU": "Relu",
    "SELU": "Selu",
    "SiLU": "Sigmoid",  # times its input
    "Sigmoid": "Sigmoid",
    "Softplus": "Softplus",
    "Tanh": "Tanh",
}
OTHER_WAY = (
    "Load it with Stable-Baselines3 and pass the network to attnpolicy.importing.import_torch, or test it as a "
    "module:function policy."
)


class Family(NamedTuple):
    """Where one kind of policy keeps the layers that choose its action."""

    name: str
    extractors: tuple[str, ...]  # the first that exists is used
    layers: tuple[str, ...]  # in order; all but the very last layer are followed by the activation
    activation: str


FAMILIES = {
    "stable_baselines3.dqn.policies": Family("DQN", ("q_net.features_extractor.",), ("q_net.q_net.",), "ReLU"),
    "sb3_contrib.qrdqn.policies": Family(
        "QR-DQN", ("quantile_net.features_extractor.",), ("quantile_net.quantile_net.",), "ReLU"
    ),
    "stable_baselines3.common.policies": Family(
        "actor-critic",
        ("pi_features_extractor.", "features_extractor."),
        ("mlp_extractor.shared_net.", "mlp_extractor.policy_net.", "action_net."),
        "Tanh",
    ),
}


class Unsupported(Exception):
    """The zip is sound, but its policy cannot be rebuilt from it."""


class Unzipped(NamedTuple):
    model: ModelProto
    hints: Hints  # the user's, with what the zip shows
    format: str
    steps: int


def read_zip(path: Path, data: bytes, hints: Hints) -> Unzipped:
    try:
        with ZipFile(BytesIO(data)) as archive:
            # Unpacked and packed again, as some browsers make people do, its files are in a folder.
            found = [name for name in archive.namelist() if name.rpartition("/")[2] == "policy.pth"]
            if len(found) != 1:
                raise InputError(
                    f"{path} is not one Stable-Baselines3 model: it has {len(found)} files named policy.pth. "
                    "Name a zip that model.save wrote. For PyTorch weights, call attnpolicy.importing.import_torch."
                )
            saved = json.loads(member(archive, found[0].removesuffix("policy.pth") + "data", MAX_JSON))
            return _rebuild(saved, read_tensors(member(archive, found[0])), hints)
    except Unsupported as error:
        raise InputError(f"{path} cannot be imported: {error}. {OTHER_WAY}") from None
    except InputError:
        raise
    except (
        BadZipFile,
        zlib.error,
        OSError,
        EOFError,
        RuntimeError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} cannot be read as a Stable-Baselines3 zip: {cause[:300]}. Save it again.") from None


def _class_name(text: str) -> str:
    """SB3 writes `str(value)` beside each value that it pickles."""
    return text.removeprefix("<class '").removesuffix("'>")


def _rebuild(saved: dict[str, Any], tensors: dict[str, Floats], hints: Hints) -> Unzipped:
    options, space = saved.get("policy_kwargs") or {}, saved["observation_space"]
    for kind, wanted in (("observation", "Box"), ("action", "Discrete")):
        if (found := _class_name(saved[f"{kind}_space"][":type:"]).rpartition(".")[2]) != wanted:
            raise InputError(f"The policy's {kind} space is {found}. attnpolicy needs one image and Discrete actions.")
    shape = tuple(space.get("_shape") or space["shape"])  # gym renamed it
    if len(shape) != 3:
        raise InputError(f"The policy observes arrays of shape {shape}, and attnpolicy needs images with channels.")
    if (module := saved["policy_class"]["__module__"]) not in FAMILIES:
        raise Unsupported(f"its policy class, from {module}, is not that of DQN, QR-DQN, PPO or A2C")
    if (extractor := _class_name(options.get("features_extractor_class", EXTRACTORS[0]))) not in EXTRACTORS:
        raise Unsupported(f"its features extractor is {extractor}, whose code is not in the zip")
    family, whole = FAMILIES[module], space["dtype"] == "uint8"
    top = _pixel_top(saved, whole)

    build = Builder("sb3")
    flow = build.cast("obs", np.float32)
    if whole and options.get("normalize_images") not in (False, "False"):
        flow = build.add("Div", flow, np.array(255, np.float32))
    tensors = {name.removeprefix("_orig_mod."): tensor for name, tensor in tensors.items()}  # from torch.compile
    flow = _features(build, flow, next(filter(None, (_layers(tensors, at) for at in family.extractors)), {}))
    activation = _class_name(options.get("activation_fn", family.activation))
    actions = int(saved["action_space"]["n"])
    _head(build, flow, [layer for at in family.layers for layer in _layers(tensors, at).values()], activation, actions)

    graph = build.graph
    graph.input.append(
        helper.make_tensor_value_info("obs", TensorProto.UINT8 if whole else TensorProto.FLOAT, ["n", *shape])
    )
    graph.output.append(helper.make_tensor_value_info("values", TensorProto.FLOAT, ["n", actions]))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    if not whole and hints.pixel_range is None and top in (1, 255):
        hints = hints.changed(pixel_range=int(top))
    if hints.env and hints.auto_fire is None and _is_atari(hints.env):
        hints = hints.changed(auto_fire=True)  # as AtariWrapper does
    return Unzipped(model, hints, f"Stable-Baselines3 {family.name}", int(saved.get("num_timesteps", 0)))


def _is_atari(env_id: str) -> bool:
    from attnpolicy.envs import describe

    return describe(env_id).atari is not None


def _pixel_top(saved: dict[str, Any], whole: bool) -> float:
    """The observation space's upper bound, having made sure that the policy was given plain pixels."""
    low, high = (float(saved["observation_space"][end].strip("[ ").split()[0].rstrip("]")) for end in ("low", "high"))
    if -np.inf < low < 0 or (saved.get("_last_original_obs") and _was_normalised(saved.get("_last_obs"), whole)):
        raise Unsupported(
            "it was trained on normalised observations, as VecNormalize makes them, and their statistics are not in "
            "the zip, so they must be put in front of the network"
        )
    if whole and (low, high) != (0, 255):
        raise Unsupported(f"its observations are bytes from {low:g} to {high:g}, and not pixels from 0 to 255")
    return high


def _was_normalised(last: dict[str, str] | None, whole: bool) -> bool:
    """VecNormalize does not always change the space, but it shows in the last observation that the policy saw."""
    literals = [given for _, given, _ in pickletools.genops(base64.b64decode(last[":serialized:"]))] if last else []
    kind = next((given for given in literals if given in ("f4", "f8")), None)
    if kind is None or whole:
        return kind is not None
    data = max((given for given in literals if isinstance(given, bytes | bytearray)), key=len)
    return bool((np.frombuffer(data, f"<{kind}") < 0).any())


def _layers(tensors: dict[str, Floats], prefix: str) -> dict[str, tuple[Floats, Floats]]:
    """The weight and bias of each layer under a prefix, in the order that they were saved."""
    names = dict.fromkeys(re.sub(r"(weight|bias)$", "", name) for name in tensors if name.startswith(prefix))
    return {name.removeprefix(prefix).rstrip("."): (tensors[f"{name}weight"], tensors[f"{name}bias"]) for name in names}


def _features(build: Builder, flow: str, layers: dict[str, tuple[Floats, Floats]]) -> str:
    if not layers:
        return build.add("Flatten", flow)
    if layers.keys() != {*NATURE_STRIDES, "linear.0"}:
        raise Unsupported("its features extractor does not have the layers of NatureCNN")
    for name, stride in NATURE_STRIDES.items():
        flow = build.add("Relu", build.add("Conv", flow, *layers[name], strides=[stride, stride]))
    return build.add("Relu", build.add("Gemm", build.add("Flatten", flow), *layers["linear.0"], transB=1))


def _head(build: Builder, flow: str, layers: list[tuple[Floats, Floats]], activation: str, actions: int) -> None:
    kind = activation.removeprefix("torch.nn.modules.activation.")
    if kind not in ACTIVATIONS:
        raise Unsupported(f"its activation is {activation}, and not one of {', '.join(ACTIVATIONS)}")
    *hidden, (weight, bias) = layers
    for layer in hidden:
        linear = build.add("Gemm", flow, *layer, transB=1)
        flow = build.add(ACTIVATIONS[kind], linear)
        flow = build.add("Mul", linear, flow) if kind == "SiLU" else flow
    # QR-DQN has a row for each quantile of each action, and acts on their mean. The others have one for each action.
    weight, bias = weight.reshape(-1, actions, weight.shape[1]).mean(axis=0), bias.reshape(-1, actions).mean(axis=0)
    build.add("Gemm", flow, weight, bias, transB=1, out="values")
