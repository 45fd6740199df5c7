"""Train visual-attention RL agents, serve them over gRPC, and find out what breaks them."""

from typing import TYPE_CHECKING

from attnpolicy.errors import (
    AttnPolicyError,
    AuthError,
    DroppedError,
    InputError,
    LateError,
    LimitError,
    ResumeError,
    ServerError,
    ServerTimeoutError,
    StaleError,
    UnavailableError,
)
from attnpolicy.lazy import on_first_use

if TYPE_CHECKING:
    from attnpolicy.client.asynchronous import connect_async
    from attnpolicy.client.blocking import connect
    from attnpolicy.local import load
    from attnpolicy.policy import Decision, Episode, Policy
    from attnpolicy.spec import PolicySpec

__all__ = [
    "AttnPolicyError",
    "AuthError",
    "Decision",
    "DroppedError",
    "Episode",
    "InputError",
    "LateError",
    "LimitError",
    "Policy",
    "PolicySpec",
    "ResumeError",
    "ServerError",
    "ServerTimeoutError",
    "StaleError",
    "UnavailableError",
    "connect",
    "connect_async",
    "load",
]

if not TYPE_CHECKING:
    __getattr__ = on_first_use(
        __name__,
        {
            "client.blocking": ("connect",),
            "client.asynchronous": ("connect_async",),
            "local": ("load",),
            "policy": ("Decision", "Episode", "Policy"),
            "spec": ("PolicySpec",),
        },
    )
