"""A recording as worlds to learn in. The teacher sees it once, in order, and the last fifth is kept for the test."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import numpy as np

from attnpolicy.envs import Arrival, World
from attnpolicy.errors import InputError
from attnpolicy.frames import Floats, Pixels
from attnpolicy.pictures import fit
from attnpolicy.policy import Policy
from attnpolicy.recordings import open_recording, write_recording
from attnpolicy.robustness.harness import Name
from attnpolicy.robustness.suites import Condition
from attnpolicy.spec import EnvSpec
from attnpolicy.terminal import Bar

from .mixture import LARGEST

LEAST_FRAMES = 100
MOST_BYTES = 2**32  # kept in a temporary file: a longer recording gives evenly spaced clips
CLIP = 64  # frames
HELD_OUT, MOST_HELD_OUT = 0.2, 2000


class ClipWorld(World):
    """Plays a clip that its seed picks, whatever the actions."""

    def __init__(self, spec: EnvSpec, actions: tuple[str, ...], frames: Pixels, clips: Sequence[range]) -> None:
        super().__init__(spec, actions, 30)
        self._frames, self._clips = frames, clips

    def start(self, seed: int | None) -> None:
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._clip = self._clips[int(self._rng.integers(len(self._clips)))]
        self.at = self._clip.start

    def send(self, action: int) -> None:
        self.at += 1

    def receive(self) -> Arrival:
        self.shown = self.at
        return Arrival(np.asarray(self._frames[self.at]), truncated=self.at == self._clip[-1])

    def close(self) -> None:
        """The frames belong to `Clips`."""


class Clips:
    def __init__(self, path: Name, teacher: Policy, own: Sequence[Condition], quiet: bool) -> None:
        self._recording = recording = open_recording(Path(path))
        length = recording.length or sum(1 for _ in recording.frames())
        if length < LEAST_FRAMES:
            raise InputError(f"{path} has {length} frames, and a student needs {LEAST_FRAMES}, or better thousands.")
        self._actions, self._split, self._file = teacher.spec.actions, int(length * (1 - HELD_OUT)), TemporaryFile()  # noqa: SIM115
        whole = any(p.kind.family == "own" for c in own if c.perturbation for p in c.perturbation.layers())
        values: list[Floats] = []
        starts, shape, episode = [], (0, 0, 0), teacher.episode()
        with closing(recording.frames()) as frames, Bar("Asking the teacher", self._split, quiet) as bar:
            for at, frame in enumerate(islice(frames, self._split)):
                if at and at in recording.starts:
                    episode.close()
                    episode = teacher.episode()
                decision = episode.act(frame, reward=self._reward(at))
                bar.show(at, at, f"{at:,}/{self._split:,} frames")
                kept = frame if whole or max(frame.shape) <= LARGEST else fit(frame, LARGEST)
                if at // CLIP % -(-self._split * kept.size // MOST_BYTES) == 0:
                    starts += [len(values)] * (at % CLIP == 0 or at in recording.starts)
                    values.append(decision.values)
                    self._file.write(kept.tobytes())
                    shape = kept.shape
        episode.close()
        self._file.flush()
        self._values, self._frames = np.array(values), np.memmap(self._file, np.uint8, "r", shape=(len(values), *shape))
        self._clips = list(map(range, starts, [*starts[1:], len(values)]))

    def _reward(self, at: int) -> float:
        return 0.0 if self._recording.rewards is None else float(self._recording.rewards[at])

    def worlds(self, spec: EnvSpec, count: int) -> list[ClipWorld]:
        self._worlds = [ClipWorld(spec, self._actions, self._frames, self._clips) for _ in range(count)]
        return self._worlds

    def teach(self, *_: object) -> Floats:
        """The teacher's values for the frame that each world last showed."""
        return self._values[[world.shown for world in self._worlds]]

    def hold_out(self, path: Path) -> Path:
        """Write the frames that training never saw as a recording."""
        with closing(self._recording.frames()) as frames, write_recording(path, self._recording.rate) as recorder:
            for at, frame in islice(enumerate(frames), self._split, self._split + MOST_HELD_OUT):
                recorder.add(frame, start=at in self._recording.starts, reward=self._reward(at))
        return path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()
