"""A policy shaped like an exported UNREAL agent, its arithmetic in NumPy, and a game that needs its memory."""

import gymnasium
import numpy as np
import onnx
from toys import Cue

from attnpolicy.frames import prepare
from attnpolicy.spec import METADATA_KEY, EnvSpec, FrameSpec, PolicySpec


class Recall(Cue):
    """Naming the column of the frame before earns 1."""

    def reset(self, **options):
        self.before = None
        return super().reset(**options)

    def step(self, action):
        reward, self.before = float(action == self.before), self.column
        frame, _, *rest = super().step(action)
        return frame, reward, *rest


gymnasium.register("Recall-v0", Recall, disable_env_checker=True)

RECALL_SPEC = PolicySpec(
    frames=FrameSpec(height=84, width=84, colour="rgb", stack=1),
    actions=("0", "1", "2"),
    attention=True,
    state_size=6,  # a fading sum of what it saw and earned, and its last action as a one-hot
    env=EnvSpec(id="Recall-v0"),
)
TILT = np.float32([0.01, -0.02, 0.03])  # what a reward adds to each value


def _thirds():
    """Weights that sum the red in each third of the frame. Cue's square gives about 1."""
    weights = np.zeros((3, 84, 3, 28, 3), np.float32)
    weights[0] = np.eye(3)[:, None] / 52_000
    return weights.reshape(-1, 3)


THIRDS = _thirds()


def write_recall(path, fade=0.1):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        recall (uint8[B, 3, 84, 84] observation, float[B, 6] state, float[B] reward)
            => (float[B, 3] values, float[B, 84, 84] attention, float[B, 6] next_state)
        <float fade = {{{fade}}}, float habit = {{0.05}}, float full = {{255}},
         int64 red = {{0}}, int64[1] one = {{1}}, int64 three = {{3}}, float[2] off_on = {{0, 1}}> {{
            pixels = Cast <to = 1> (observation)
            reds = Gather <axis = 1> (pixels, red)
            attention = Div (reds, full)
            flat = Flatten (pixels)
            seen = MatMul (flat, thirds)
            memory, last = Split <axis = 1, num_outputs = 2> (state)
            column = Unsqueeze (reward, one)
            earned = Mul (column, tilt)
            fresh = Mul (seen, fade)
            repeat = Mul (last, habit)
            values = Sum (memory, fresh, repeat, earned)
            faded = Mul (memory, fade)
            kept = Sum (faded, seen, earned)
            action = ArgMax <axis = 1, keepdims = 0> (values)
            chosen = OneHot (action, three, off_on)
            next_state = Concat <axis = 1> (kept, chosen)
        }}""")
    weights = {"thirds": THIRDS, "tilt": TILT}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.helper.set_model_props(model, {METADATA_KEY: RECALL_SPEC.model_dump_json()})
    onnx.save(model, path)
    return path


def script(seed, length=6):
    """An episode's frames, each with the reward that came with it."""
    rng = np.random.default_rng(seed)
    frames = rng.integers(rng.integers(4, 60, (length, 1, 3, 1)).repeat(16, axis=2), size=(length, 36, 48, 3))
    return list(zip(frames.astype(np.uint8), [0.0, *rng.choice([-2.0, 1.0, 3.0], length - 1).tolist()], strict=True))


def expected(steps, fade=0.1):
    """The values for each of one episode's frames and rewards, worked out without the graph."""
    memory, last, rows = np.zeros(3), np.zeros(3), []
    for frame, reward in steps:
        seen = prepare(RECALL_SPEC.frames, frame).ravel().astype(float) @ THIRDS
        rows.append(memory + fade * seen + 0.05 * last + reward * TILT)
        memory, last = fade * memory + seen + reward * TILT, np.eye(3)[rows[-1].argmax()]
    return np.array(rows)


def assert_follows(values, steps, fade=0.1):
    np.testing.assert_allclose(values, expected(steps, fade), atol=2e-4)
