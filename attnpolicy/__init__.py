"""Train visual-attention RL agents, serve them over gRPC, and find out what breaks them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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

# Imported on first use, so that a client never loads ONNX Runtime and `--help` loads next to nothing.
_HOMES = {
    "connect": "client.blocking",
    "connect_async": "client.asynchronous",
    "load": "local",
    "Decision": "policy",
    "Episode": "policy",
    "Policy": "policy",
    "PolicySpec": "spec",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'attnpolicy' has no attribute {name!r}")
        return getattr(import_module(f"attnpolicy.{_HOMES[name]}"), name)
