"""What a network cannot show about itself, as its user says it."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import EnvSpec, Settings

MAX_ACTIONS = 65_536


def _listed(given: object) -> object:
    if isinstance(given, str):
        return [word.strip() for word in given.strip("[]() ").split(",")]
    return [given] if isinstance(given, int | float) else given


def _paired(given: object) -> object:
    if isinstance(given, str):
        return dict(word.strip().partition("=")[::2] for word in given.split(","))
    return given


def _number(given: object) -> object:
    return int(given) if isinstance(given, str) and given.isdecimal() else given


def _named(given: object) -> object:
    """A count stands for that many numbered actions."""
    count = _number(given)
    return list(map(str, range(min(count, MAX_ACTIONS + 1)))) if isinstance(count, int) else _listed(given)


class Hints(Settings):
    """The keywords of `import_file` and `import_torch`. Subclasses spell them as their own users do."""

    SPELLING: ClassVar[str] = "{name}={value!r}"

    pixel_range: Annotated[Literal[1, 255], BeforeValidator(_number)] | None = None
    mean: Annotated[tuple[float, ...], BeforeValidator(_listed)] = (0.0,)
    std: Annotated[tuple[PositiveFloat, ...], BeforeValidator(_listed)] = (1.0,)
    input: str | None = None
    input_shape: Annotated[tuple[PositiveInt, ...], BeforeValidator(_listed)] | None = None
    layout: str | None = None
    colour: Literal["grey", "rgb", "bgr"] | None = None
    resize: Literal["stretch", "pad", "crop"] = "stretch"
    padding: Literal["zeros", "repeat"] = "zeros"
    values: str | None = None
    state: Annotated[dict[str, str], BeforeValidator(_paired)] = Field(default={})
    constant: Annotated[dict[str, float], BeforeValidator(_paired)] = Field(default={})
    actions: Annotated[tuple[str, ...], BeforeValidator(_named), Field(max_length=MAX_ACTIONS)] = ()
    env: str | None = None
    frame_skip: int | None = None
    sticky_actions: float | None = None
    auto_fire: bool | None = None

    @classmethod
    def read(cls, given: Mapping[str, object]) -> Self:
        """Check what the user gave. None stands for not given."""
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise UnknownNameError("option", unknown[0], cls.model_fields)
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            name, problem = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
            raise InputError(f"{cls.spell(name, given[name])} cannot be used. {problem}.") from None

    @classmethod
    def spell(cls, name: str, value: object) -> str:
        """How the user would give an option, for messages."""
        return cls.SPELLING.format(name=name, dashed=name.replace("_", "-"), value=value)

    def setting(self, count: int | None) -> tuple[tuple[str, ...], EnvSpec | None]:
        """Return the names of a policy's `count` actions, and its environment. None takes the count from the hints."""
        names, env = self.actions, None
        atari = {
            name: value
            for name in ("frame_skip", "sticky_actions", "auto_fire")
            if (value := getattr(self, name)) is not None
        }
        if names and (len(set(names)) != len(names) or count not in (None, len(names))):
            raise InputError(f"Give each of the policy's {count or len(names)} actions one name of its own.")
        if self.env is not None:
            names, env = self._in_env(self.env, count, atari)
        elif atari:
            raise InputError(f"Atari's settings need a game: add {self.spell('env', 'ALE/Pong-v5')} or another.")
        return names or tuple(map(str, range(count or 0))), env

    def _in_env(self, env_id: str, count: int | None, atari: dict[str, object]) -> tuple[tuple[str, ...], EnvSpec]:
        from ale_py import Action

        from attnpolicy.envs import describe, open_worlds
        from attnpolicy.rollout import match_actions

        env = describe(env_id)
        if env.atari:
            whole = (count or len(self.actions)) == len(Action.__members__)
            env = env.changed(atari=env.atari.changed(full_action_space=whole, **atari))
        elif atari:
            raise InputError(f"{env_id} is not an Atari game, so it has no {' or '.join(atari)}.")
        with open_worlds(env, 1) as [world]:
            names = self.actions or world.actions
            match_actions(names, world)
        if count not in (None, len(names)):
            raise InputError(
                f"The policy has {count} actions, and {env_id} has {len(names)}: {', '.join(names)}. Check the "
                f"environment, or name the policy's own, in order, with {self.spell('actions', 'A,B,C')}."
            )
        return names, env


class Flags(Hints):
    """The options of `attnpolicy import`."""

    SPELLING = "--{dashed} {value}"
