"""Small environments and policies whose right answers are known."""

import asyncio
from contextlib import contextmanager
from functools import cache
from threading import Thread

import gymnasium
import numpy as np
import onnx
from gymnasium import spaces

from attnpolicy.model import Outputs
from attnpolicy.serving.config import Config, Limits, Security
from attnpolicy.serving.metrics import Metrics
from attnpolicy.serving.models import Models, ServedModel
from attnpolicy.serving.security import Guard
from attnpolicy.serving.server import listening
from attnpolicy.spec import METADATA_KEY, EnvSpec, FrameSpec, PolicySpec


class Cue(gymnasium.Env):
    """A square shows in one of three columns, and naming its column earns `prize`. Ten steps make a game."""

    def __init__(self, prize=1.0, grey=False, first_action=0, colour=(200, 200, 200)):
        self.prize, self.grey, self.colour = prize, grey, colour
        self.observation_space = spaces.Box(0, 255, (36, 48) if grey else (36, 48, 3), np.uint8)
        self.action_space = spaces.Discrete(3, start=first_action)
        self.screen = np.zeros((36, 48, 3), np.uint8)  # redrawn in place, as many simulators do

    def _draw(self):
        self.column, top = self.np_random.integers(3), self.np_random.integers(28)
        self.screen[:] = (0, 0, 100)
        self.screen[top : top + 8, 16 * self.column + 4 : 16 * self.column + 12] = self.colour
        return self.screen[..., 0] if self.grey else self.screen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._draw(), {}

    def step(self, action):
        reward = self.prize * float(action - self.action_space.start == self.column)
        self.steps += 1
        return self._draw(), reward, self.steps == 10, False, {}


class Shaped(gymnasium.Env):
    def __init__(self, shape, dtype="uint8", continuous=False):
        self.observation_space = spaces.Box(0, 1, tuple(shape), dtype)
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)


gymnasium.register("Cue-v0", Cue, disable_env_checker=True)
gymnasium.register("Shaped-v0", Shaped, disable_env_checker=True)

CUE_SPEC = PolicySpec(
    frames=FrameSpec(height=12, width=12), actions=("0", "1", "2"), attention=True, env=EnvSpec(id="Cue-v0")
)


class Recorder:
    """A `Model` that keeps what it is given. It picks the newest frame's brightest third, and its map is that frame."""

    def __init__(self, spec=CUE_SPEC, version="1"):
        self.spec, self.version = spec, version
        self.batches = []

    def run(self, observations, attention=False, carried=None):
        self.batches.append(observations.copy())
        newest = observations[:, -1].astype(np.float32) / 255
        bands = np.array_split(newest, len(self.spec.actions), axis=2)
        return Outputs(np.stack([band.mean(axis=(1, 2)) for band in bands], axis=1), newest if attention else None)

    @property
    def seen(self):
        return np.concatenate(self.batches)


def write_cue_policy(path, spec=CUE_SPEC):
    """A policy file that does what `Recorder` does, for frames of 12 by 12."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        cue (uint8[B, 4, 12, 12] observation) => (float[B, 3] values, float[B, 12, 12] attention)
        <int64 last = {3}, float full = {255}, int64[4] thirds = {-1, 12, 3, 4}, int64[2] axes = {1, 3}> {
            pixels = Cast <to = 1> (observation)
            newest = Gather <axis = 1> (pixels, last)
            attention = Div (newest, full)
            bands = Reshape (attention, thirds)
            values = ReduceMean <keepdims = 0> (bands, axes)
        }""")
    if spec is not None:
        onnx.helper.set_model_props(model, {METADATA_KEY: spec if isinstance(spec, str) else spec.model_dump_json()})
    onnx.save(model, path)
    return path


class Address(str):
    """A test server's address, with its insides."""


@cache
def _server_loop():
    """grpc.aio works best with one event loop in a process, so all test servers share this one."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_async(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _server_loop()).result(120)


@contextmanager
def serving(models, port=0, security=None, **limits):
    """Serve `Model` objects on loopback from a thread of this process, and yield the address."""
    metrics, config = Metrics(), Config(port=port, limits=Limits(**{"drain_seconds": 0} | limits))
    served = Models({name: ServedModel(name, model, metrics) for name, model in models.items()})
    server = listening(config, Guard(security or Security()), served, metrics)
    address = Address(f"127.0.0.1:{run_async(server.__aenter__())}")
    address.models, address.metric = served, metrics.registry.get_sample_value
    try:
        yield address
    finally:
        run_async(server.__aexit__(None, None, None))


def flat(level, height=20, width=30):
    return np.full((height, width, 3), level, np.uint8)


def noise(seed, height=36, width=48):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
