"""An environment, perturbations and policies whose breaking points are known."""

from unittest.mock import patch

import gymnasium
import numpy as np
import pytest
from toys import CUE_SPEC, Cue, Recorder

from attnpolicy.cli import main
from attnpolicy.local import LocalPolicy
from attnpolicy.robustness.perturbations import from_function
from attnpolicy.spec import EnvSpec


class Gate(Cue):
    """Only the answers at the steps in `paid` earn anything. `wage` is paid for the whole game, whatever is done."""

    def __init__(self, length=30, paid=(20, 21, 22), wage=0.0, seeded=True):
        super().__init__()
        self.length, self.paid, self.wage, self.seeded = length, paid, wage, seeded

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed if self.seeded else None)

    def step(self, action):
        frame, reward, *_ = super().step(action)
        last = self.steps == self.length
        return frame, reward * (self.steps - 1 in self.paid) + self.wage * last, last, False, {}


gymnasium.register("Gate-v0", Gate, disable_env_checker=True)


def gate(**options):
    return EnvSpec(id="Gate-v0", options=options)


def shifted(frame, rng, strength=1.0):
    """From a strength of 0.3 on, the square is always in a wrong column."""
    return np.roll(frame, frame.shape[1] // 3, axis=1) if strength >= 0.3 else frame


SHIFTED = from_function(shifted)


def brightest(frame):
    return int(frame[..., 0].reshape(len(frame), 3, -1).sum(axis=(0, 2)).argmax())


class Forgetful(Recorder):
    """A `Recorder` that keeps nothing."""

    def run(self, *arguments):
        outputs = super().run(*arguments)
        self.batches.clear()
        return outputs


class Lagging(Forgetful):
    """A recurrent model: it answers for the frame before, which it knows only through its state."""

    def __init__(self):
        super().__init__(CUE_SPEC.changed(state_size=3))

    def run(self, observations, attention=False, carried=None):
        outputs = super().run(observations, attention)
        return outputs._replace(values=carried.state, state=outputs.values)


def cue(version="1"):
    return LocalPolicy("cue", Forgetful(version=version))


def cue_frames(count, seed=0):
    env = Cue()
    env.reset(seed=seed)
    return np.array([env.step(0)[0].copy() for _ in range(count)])


def status_of(*words):
    """Run the command line in this process, which is quicker than starting one."""
    with patch("sys.argv", ["attnpolicy", *map(str, words)]), patch("signal.signal"), pytest.raises(SystemExit) as end:
        main()
    return end.value.code
