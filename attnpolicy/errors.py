"""Errors whose message is meant for the user: the command line prints them without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

LONG_LIST = 40  # names: a good guess says more than these would


class AttnPolicyError(Exception):
    """The base of every error that attnpolicy raises on purpose."""


class InputError(AttnPolicyError, ValueError):
    """A frame, file, name or setting cannot be used."""


class UnknownNameError(InputError):
    """A name is not among the valid ones."""

    def __init__(self, kind: str, name: str, valid: Iterable[str]) -> None:
        names = sorted(valid)
        nearest = get_close_matches(name, names, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        choices = "" if guess and len(names) > LONG_LIST else f" Choose from: {', '.join(names)}."
        super().__init__(f"There is no {kind} {name[:100]!r}.{guess}{choices}")


class ServerError(AttnPolicyError):
    """A server could not be reached, or ended the call. `code` names the gRPC status."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class UnavailableError(ServerError):
    """No replica could be reached in time."""


class ServerTimeoutError(ServerError):
    """The server took longer than the connection's timeout."""


class AuthError(ServerError):
    """The server wants a token, or another one."""


class LimitError(ServerError):
    """The server is full, or the request is too large."""


class ResumeError(ServerError):
    """No replica has the version of the model that an episode began with."""


class StaleError(AttnPolicyError):
    """The frames named by `frame_ids` got no action, because it would have been stale. Go on with newer ones."""

    def __init__(self, frame_ids: Sequence[int], reason: str) -> None:
        super().__init__(f"Frame {', '.join(map(str, frame_ids[:8]))} got no action: {reason}.")
        self.frame_ids = tuple(frame_ids)


class LateError(StaleError):
    """The deadline passed."""


class DroppedError(StaleError):
    """In real-time mode, a newer frame took this one's place."""
