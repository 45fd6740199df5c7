"""A perturbation as a Gymnasium wrapper, for training and evaluation loops other than ours."""

import traceback
from collections.abc import Callable
from copy import deepcopy
from typing import Any, SupportsFloat

import cv2
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import AtariPreprocessing

from attnpolicy.envs import is_image
from attnpolicy.errors import InputError, UnknownNameError

from .perturbations import Effect, Perturbation, from_function, make


class Perturbed(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Perturb uint8 RGB or grey observations, or the entry `key` of a Dict. Actions may be of any space.

    `reset(seed=n)` gives the draws of `perturbation.start(n)`, and fixes those of the unseeded episodes after it.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        perturbation: Perturbation | str | Callable[..., object],
        key: str | None = None,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, perturbation=perturbation, key=key)
        gymnasium.Wrapper.__init__(self, env)
        if not isinstance(perturbation, Perturbation):
            perturbation = make(perturbation) if isinstance(perturbation, str) else from_function(perturbation)
        self.perturbation, self._key = perturbation, key
        self._sees = any(layer.kind.alters == "frames" for layer in perturbation.layers())
        if self._sees:
            self.observation_space = _widened(env.observation_space, key)
        self._seeds = np.random.default_rng()  # not the environment's, whose episodes must stay as they were
        self._effect: Effect | None = None
        self._index = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._sees and self._effect is None:
            _refuse_blind_callers()
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._seeds = np.random.default_rng(seed).spawn(1)[0]
        self._effect = self.perturbation.start(int(self._seeds.integers(2**63)) if seed is None else seed)
        self._index = 0
        return self._observe(self._effect, observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._effect is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        observation, reward, terminated, truncated, info = self.env.step(
            self._effect.action(deepcopy(action), self._index)
        )
        self._index += 1
        return self._observe(self._effect, observation), reward, terminated, truncated, info

    def _observe(self, effect: Effect, observation: Any) -> Any:
        if not self._sees:
            return deepcopy(observation)
        image = observation if self._key is None else observation[self._key]
        if image.shape[2:] == (3,):
            image = effect.frame(image, self._index).copy()  # the caller may write to it
        else:
            coloured = effect.frame(np.dstack([image] * 3), self._index)
            image = cv2.cvtColor(coloured, cv2.COLOR_RGB2GRAY).reshape(image.shape)
        return image if self._key is None else {**observation, self._key: image}


def _widened(space: gymnasium.Space[Any], key: str | None) -> gymnasium.Space[Any]:
    """The same space, but that its image may take every value."""
    if isinstance(space, Dict):
        if key is None:
            raise InputError(f"The observation has the entries {', '.join(space.keys())}. Name the image with key=.")
        if key not in space.spaces:
            raise UnknownNameError("observation entry", key, space.keys())
        return Dict([(name, _widened(entry, None) if name == key else entry) for name, entry in space.items()])
    if key is not None:
        raise InputError(f"key={key!r} is for Dict observations, and these are a {type(space).__name__}.")
    if not is_image(space):
        raise InputError(
            f"Perturbations need uint8 [height, width, 3] or [height, width] images, not {space!s:.100}. "
            "Wrap the environment before its frames are scaled, stacked or transposed."
        )
    return Box(0, 255, space.shape, np.uint8)


def _refuse_blind_callers() -> None:
    """A wrapper cannot see what wraps it, except among its callers."""
    if any(isinstance(frame.f_locals.get("self"), AtariPreprocessing) for frame, _ in traceback.walk_stack(None)):
        raise InputError(
            "AtariPreprocessing reads the emulator itself, so it would discard the perturbed frames. "
            "Wrap the other way round: Perturbed(AtariPreprocessing(env), perturbation)."
        )
