"""Train visual-attention RL agents, serve them over gRPC, and find out what breaks them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnpolicy.errors import AttnPolicyError, InputError, ServerError

if TYPE_CHECKING:
    from attnpolicy.client import connect
    from attnpolicy.local import load
    from attnpolicy.policy import Decision, Episode, Policy
    from attnpolicy.spec import PolicySpec

__all__ = [
    "AttnPolicyError",
    "Decision",
    "Episode",
    "InputError",
    "Policy",
    "PolicySpec",
    "ServerError",
    "connect",
    "load",
]

# Imported on first use, so that a client never loads ONNX Runtime and `--help` loads next to nothing.
_HOMES = {
    "connect": "client",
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
