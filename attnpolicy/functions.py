"""A plain Python function as a policy: a raw frame in, an action out."""

import inspect
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary
from zlib import crc32

import numpy as np

from attnpolicy.errors import InputError
from attnpolicy.frames import Pixels, to_rgb, unpack
from attnpolicy.importing.hints import Hints
from attnpolicy.modules import blame
from attnpolicy.policy import Policy
from attnpolicy.spec import FrameSpec, PolicySpec
from attnpolicy.turn import Answer, Memory, Turn

THUMBNAIL = FrameSpec(height=64, width=64, colour="rgb", stack=1)  # what episodes keep; the function gets whole frames
MAX_STACK = 32  # a longer list of frames is taken for a log
WATCHED_CALLS = range(MAX_STACK + 2, 1000)
UNNAMED_ACTIONS = 256  # where neither the function nor an environment says how many there are


class FunctionPolicy(Policy):
    """Calls `function(frame)`. A class is made anew for each episode, and its instance is called: it may remember.

    The actions are the function's attribute `actions`, a count or a list of names, or else the environment's.
    A decision's values are 1 for its action and 0 for the others.
    """

    def __init__(self, function: Callable[..., Any], env_id: str | None = None, name: str | None = None) -> None:
        self.name = name or str(getattr(function, "__name__", type(function).__name__))
        self.version, self._function = "unversioned", function
        actions, env = Hints.read({"env": env_id, "actions": getattr(function, "actions", None)}).setting(None)
        self.spec = PolicySpec(frames=THUMBNAIL, actions=actions or tuple(map(str, range(UNNAMED_ACTIONS))), env=env)
        self._instances: WeakKeyDictionary[Memory, Callable[..., Any]] = WeakKeyDictionary()
        self._episodes = self._shared_calls = 0

    def _answer(self, turn: Turn) -> list[Answer]:
        if any(query.saliency for query in list(turn.queries())):
            raise InputError(f"{self.name} is a function, which has no values to make a map from. Ask for no saliency.")
        answers = []
        for episode, frame in zip(turn.episodes, turn.frames, strict=True):
            began = time.monotonic()
            action = self._checked_call(episode, to_rgb(*unpack(frame, turn.encoding)))
            values = np.zeros(len(self.spec.actions), np.float32)
            values[action] = 1
            answers.append(Answer(action, values, None, None, self.version, time.monotonic() - began))
        return answers

    def _checked_call(self, episode: Memory, frame: Pixels) -> int:
        """Refuse a function that remembers frames once it has several episodes, whose frames it would mix."""
        self._episodes += not episode.decisions
        self._shared_calls += self._episodes > 1
        if isinstance(self._function, type) or self._shared_calls not in WATCHED_CALLS:
            return self._call(episode, frame.copy())
        before, action, after = _kept(self._function), self._call(episode, frame.copy()), _kept(self._function)
        if after != before and self._call(episode, frame.copy()) != action and _kept(self._function) != after:
            raise InputError(
                f"{self.name} keeps earlier frames, and would mix those of episodes that run side by side. "
                "Name a class that holds them and has __call__(self, frame): one is made for each episode."
            )
        return action

    def _call(self, episode: Memory, frame: Any) -> int:
        try:
            if isinstance(self._function, type) and episode not in self._instances:
                self._instances[episode] = self._function()
            result = self._instances.get(episode, self._function)(frame)
        except (Exception, SystemExit) as error:
            raise blame(f"{self.name}, given a frame of shape {frame.shape},", error) from error
        action = result.item() if hasattr(result, "item") and math.prod(getattr(result, "shape", ())) == 1 else result
        if not isinstance(action, int) or not 0 <= action < len(self.spec.actions):
            raise InputError(
                f"{self.name} returned {result!r:.100}. It must return the index of an action: one whole number "
                f"from 0 to {len(self.spec.actions) - 1}."
            )
        return int(action)

    def _release(self, episode: Memory) -> None:
        self._instances.pop(episode, None)


def _kept(function: Callable[..., Any]) -> list[int]:
    """Checksums of the arrays, alone or in short sequences, that a function names or that its object holds."""
    held = [*getattr(getattr(function, "__self__", function), "__dict__", {}).values()]
    if inspect.isfunction(function):
        named = inspect.getclosurevars(function)
        held += [*named.globals.values(), *named.nonlocals.values(), *(function.__defaults__ or ())]
    held += [item for value in held if isinstance(value, list | deque) and len(value) <= MAX_STACK for item in value]
    return [crc32(value.tobytes()) for value in held if isinstance(value, np.ndarray)]
