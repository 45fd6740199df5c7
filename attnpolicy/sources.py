"""What the name of a policy stands for, on the command line and in the pytest plugin."""

import attnpolicy
from attnpolicy.policy import Policy


def open_policy(name: str, env_id: str | None = None) -> Policy:
    """Open a shipped agent, a policy file or `grpc[s]://HOST:PORT/MODEL`."""
    if not name.startswith(("grpc://", "grpcs://")):
        return attnpolicy.load(name)
    policy = attnpolicy.connect(name)
    policy.pin()  # a reload must not mix two versions' games into one result
    return policy
