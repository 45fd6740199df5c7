"""What the name of a policy stands for, on the command line and in the pytest plugin."""

import re
from pathlib import Path

import attnpolicy
from attnpolicy.modules import find_function
from attnpolicy.policy import Policy

FUNCTION = re.compile(r"(.+\.py|\w[\w.-]*):[^\W\d][\w.]*")


def open_policy(name: str, env_id: str | None = None) -> Policy:
    """Open a shipped agent, a policy file, `grpc[s]://HOST:PORT/MODEL` or `module:function`.

    A function, or a model on another maker's server, has no spec of its own: it takes its actions from `env_id`.
    """
    if name.startswith(("grpc://", "grpcs://")):
        from attnpolicy.inference_client import InferencePolicy, is_foreign

        if is_foreign(name):
            return InferencePolicy(name, env_id)
        policy = attnpolicy.connect(name)
        policy.pin()  # a reload must not mix two versions' games into one result
        return policy
    if FUNCTION.fullmatch(name) and not Path(name).is_file():
        from attnpolicy.functions import FunctionPolicy

        return FunctionPolicy(find_function(name), env_id, name)
    return attnpolicy.load(name)
