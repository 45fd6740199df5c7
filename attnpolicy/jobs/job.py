"""What passes between a command and its jobs. All of it is JSON, with bytes in base64."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path

from pydantic import ConfigDict

from attnpolicy.files import write_bytes
from attnpolicy.spec import Settings

Files = dict[str, bytes]  # by relative path


class Message(Settings):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


Send = Callable[[Message], None]


class Job(Message, ABC):
    """Work that holds all it needs, and may be lost at any moment. Define it at the top level of a module."""

    @abstractmethod
    def work(self, scratch: Path, send: Send) -> None:
        """Run in the job's process, and send results as they come. `scratch` is an empty folder, removed afterwards."""


class Errand(ABC):
    """The command's side of a job."""

    @abstractmethod
    def job(self) -> Job | None:
        """What is left to do, if anything. It is asked for again whenever a worker is lost."""

    @abstractmethod
    def hear(self, message: bytes) -> None:
        """Take the JSON of what the job sent. Nothing is heard from an attempt once the next has been asked for."""


class News(bytes, Enum):
    """The first byte of each line that comes back from a job."""

    BEGUN = b"b"
    MESSAGE = b"m"
    DONE = b"d"
    REFUSED = b"r"  # an InputError
    FAILED = b"f"
    LOST = b"l"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        write_bytes(folder / name, data)
