"""The interface that local and served policies share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self, Unpack

from attnpolicy.frames import Frame, Pixels
from attnpolicy.spec import PolicySpec
from attnpolicy.turn import Answer, Memory, Options, Turn
from attnpolicy.turn import Decision as Decision


class Episode(Memory):
    """One game or task: it remembers the frames that came before. Use it from one thread at a time."""

    policy: "Policy"

    def act(self, frame: Frame, **options: Unpack[Options]) -> Decision:
        """Decide on the newest frame: uint8 [H, W, 3] in RGB order, unless `encoding` says otherwise.

        The keywords are `saliency`, `reward`, `frame_id`, `encoding`, `deadline`, `map_side` and `overlay`.
        """
        return self.policy.act([self], [frame], **options)[0]


class Policy(ABC):
    """Something that turns frames into actions."""

    name: str
    version: str
    spec: PolicySpec
    source = ""  # the name or path that it was loaded from

    def episode(self) -> Episode:
        """Start an episode."""
        return Episode(self)

    def act(
        self, episodes: Sequence[Episode], frames: Sequence[Frame] | Pixels, **options: Unpack[Options]
    ) -> list[Decision]:
        """Decide on one frame for each episode. A call that raises leaves every episode as it was."""
        turn = Turn(self, episodes, frames, **options)
        return turn.finish(self._answer(turn) if episodes else [])

    def pin(self, pinned: bool = True) -> bool:
        """Start later episodes on `version` too, and not on a server's newest. Return whether that was so before."""
        return True

    @abstractmethod
    def _answer(self, turn: Turn) -> list[Answer]:
        """Run the network on a turn's queries."""

    def _release(self, episode: Memory) -> None:  # noqa: B027 (only some policies hold anything)
        """Hear that an episode is closed."""

    def close(self) -> None:  # noqa: B027
        """Release what the policy holds, such as a connection."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
