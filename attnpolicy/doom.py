"""ViZDoom's scenarios, which come with the `doom` extra."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import vizdoom.gymnasium_wrapper  # noqa: F401 (it registers the scenarios)

from attnpolicy.envs import Arrival, GymWorld
from attnpolicy.errors import InputError
from attnpolicy.spec import EnvSpec


class DoomWorld(GymWorld):
    """One engine, in a process of its own, and a thread that waits for it. Actions are named after its buttons."""

    def __init__(self, spec: EnvSpec) -> None:
        # The engine keeps its settings in the current folder: it would leave files there, and obey any that it found.
        self._home = TemporaryDirectory(ignore_cleanup_errors=True)
        self._thread = ThreadPoolExecutor(1)
        self._stepping: Future[None] | None = None
        super().__init__(spec, doom_config_path=str(Path(self._home.name, "doom.ini")))
        scenario: Any = self._env.unwrapped
        try:
            with chdir(self._home.name):
                scenario.game.init()
        except Exception as error:  # ViZDoom's errors share no base class
            self.close()
            raise InputError(f"ViZDoom cannot start {spec.id}: {error}") from None
        buttons = scenario.game.get_available_buttons()
        self.actions = tuple(
            "+".join(button.name for button, down in zip(buttons, pressed, strict=True) if down) or "NOOP"
            for pressed in scenario.button_map
        )
        self.rate /= scenario.frame_skip

    def start(self, seed: int | None) -> None:
        self._wait()  # a rollout that was cut short leaves a step under way
        super().start(seed)

    def send(self, action: int) -> None:
        self._stepping = self._thread.submit(self._step, action)

    def receive(self) -> Arrival:
        self._wait()
        return self._arrival

    def _wait(self) -> None:
        stepping, self._stepping = self._stepping, None
        if stepping:
            stepping.result()

    def _step(self, action: int) -> None:
        before = self._arrival.frame
        super().send(action)
        if self._arrival.terminated:  # it then shows black, and also says so when the time is merely up
            self._arrival = self._arrival._replace(frame=before, terminated=not self._arrival.truncated)

    def close(self) -> None:
        self._thread.shutdown()
        super().close()
        self._home.cleanup()
