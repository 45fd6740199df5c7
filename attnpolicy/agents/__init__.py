"""The agents that ship in the package."""

import os
import re
from pathlib import Path

from attnpolicy.errors import InputError, UnknownNameError


def shipped() -> dict[str, Path]:
    """Each shipped agent's file, by name."""
    return {path.stem: path for path in Path(__file__).parent.glob("*.onnx")}


def find(source: str | os.PathLike[str]) -> Path:
    """Return the policy file that a name or path stands for. A bare name of a shipped agent always means that agent."""
    agents = shipped()
    if isinstance(source, str) and source in agents:
        return agents[source]
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise InputError(
            f"{path} is a folder. Name the policy file: a finished run has it at {path / 'policy.onnx'}, and "
            "`attnpolicy export` makes one of an unfinished run."
        )
    if re.fullmatch(r"(\[.+\]|[\w.-]+):\d+(/.*)?", str(source)):
        raise InputError(f"There is no file {source}. For a server, write grpc://{source}, or call `connect`.")
    if re.fullmatch(r".{2,}:\w+", str(source)):
        raise InputError(f"There is no file {source}. A function cannot be served or loaded, but `test` takes one.")
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"There is no file {path}. Check the path.")
    raise UnknownNameError("file or shipped agent", str(source), agents)
