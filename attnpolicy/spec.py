"""`PolicySpec`: what a policy file says about how to feed it and where it came from."""

import json
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from attnpolicy.errors import InputError

METADATA_KEY = "attnpolicy.spec"
PRECISE_KEY = "attnpolicy.fp32"  # in an int8 file: the file that it was made from, in base64


class Settings(BaseModel):
    """An immutable value that refuses fields it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def changed(self, **changes: object) -> Self:
        """Return a copy with some fields replaced, checked like a new value."""
        try:
            return self.model_validate(dict(self) | changes)
        except ValidationError as error:
            raise InputError(f"Invalid setting. {problems(error)}.") from None


class Stored(Settings):
    """A value that outlives the release that wrote it. Each format counts its own versions."""

    version: int = 1

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> Self:
        """Parse stored text, naming `source` in any error."""
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source} is damaged: {error}.") from None
        version = fields.get("version") if isinstance(fields, dict) else None
        known = cls.model_fields["version"].default
        if isinstance(version, int) and version > known:
            raise InputError(
                f"{source} has format version {version}, and this release reads {known}. Upgrade attnpolicy."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise InputError(f"{source} is damaged: {problems(error)}.") from None


def problems(error: ValidationError) -> str:
    """Put a validation error on one line."""
    found = ((".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors()[:5])
    return "; ".join(f"{place}: {text}".removeprefix(": ").rstrip(".") for place, text in found)


class FrameSpec(Settings):
    """How raw frames become the network's input."""

    height: int = Field(ge=1, le=1024)
    width: int = Field(ge=1, le=1024)
    colour: Literal["grey", "rgb"] = "grey"
    resize: Literal["stretch", "pad", "crop"] = "stretch"
    stack: int = Field(default=4, ge=1, le=32)
    padding: Literal["repeat", "zeros"] = "repeat"  # what stands before an episode's first frame

    @property
    def channels(self) -> int:
        return 1 if self.colour == "grey" else 3

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """The shape of one prepared frame."""
        return self.channels, self.height, self.width

    @property
    def observation_shape(self) -> tuple[int, int, int]:
        """The shape of one stack, oldest frame first."""
        return self.stack * self.channels, self.height, self.width


class AtariSpec(Settings):
    """The emulator's settings."""

    frame_skip: int = Field(default=4, ge=1, le=60)
    sticky_actions: float = Field(default=0.25, ge=0, lt=1)
    noop_max: int = Field(default=30, ge=0, le=1000)
    full_action_space: bool = False
    auto_fire: bool = False  # press FIRE for the agent at the start and after each lost life


class EnvSpec(Settings):
    """The Gymnasium environment that a policy plays."""

    id: str
    max_steps: int = Field(default=27_000, ge=1)
    atari: AtariSpec | None = None
    options: dict[str, JsonValue] = {}  # keywords for `gymnasium.make`, or Atari's `mode` and `difficulty`
    image_key: str | None = None  # where observations are dictionaries with several images

    @property
    def summary(self) -> str:
        """The id, with the settings that change what a score means."""
        if self.atari is None:
            return self.id
        fire = ", FIRE pressed for it" * self.atari.auto_fire
        return f"{self.id} (frame skip {self.atari.frame_skip}, sticky actions {self.atari.sticky_actions:g}{fire})"


class Provenance(Settings):
    """How a policy was made."""

    command: str
    steps: int
    device: str
    attnpolicy: str
    settings: dict[str, JsonValue] = {}  # all of them: the command relies on the defaults of its release


class Int8Check(Settings):
    """What export measured before it chose 8-bit arithmetic, against the same policy in full precision."""

    agreement: float  # the share of frames with the same action
    retention: float
    interval: tuple[float, float]
    episodes: int


class PolicySpec(Stored):
    """Everything needed to use a policy's graph."""

    frames: FrameSpec
    actions: tuple[str, ...] = Field(min_length=1)
    attention: bool = False  # whether the graph has the output `attention`
    state_size: int = Field(default=0, ge=0, le=2**20)  # above 0, it takes `state` and `reward` and gives `next_state`
    env: EnvSpec | None = None
    provenance: Provenance | None = None
    int8: Int8Check | None = None
