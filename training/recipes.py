"""Recipes: an agent and the way it learns, as one value."""

import json
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import EnvSpec, FrameSpec, Settings, Stored

PATCH = 4  # the side, in pixels, of the squares that the encoder embeds and the mask weighs


class NetworkSettings(Settings):
    front_end: Literal["mask", "none"] = "mask"
    mask_floor: float = Field(default=0.1, ge=0, lt=1)
    motion_gain: float = Field(default=3.0, gt=0)
    channels: tuple[int, ...] = Field(default=(16, 32), min_length=2, max_length=4)
    hidden: int = Field(default=256, ge=1, le=8192)


class AugmentSettings(Settings):
    noise: float = Field(default=0.0, ge=0, le=1)
    tone: float = Field(default=0.0, ge=0, le=10)


class Recipe(Settings):
    """The defaults are the `quick` recipe. docs/training.md explains each setting."""

    steps: int = Field(default=250_000, ge=1)
    frames: FrameSpec = FrameSpec(height=64, width=64)
    network: NetworkSettings = NetworkSettings()
    # Acting
    worlds: int = Field(default=32, ge=1, le=1024)
    explore_steps: int = Field(default=20_000, ge=1)
    final_epsilon: float = Field(default=0.01, ge=0, le=1)
    # Replay
    replay: int = Field(default=150_000, ge=1)
    warm_up: int = Field(default=3_200, ge=1)
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    importance_exponent: float = Field(default=0.4, ge=0, le=1)
    # Targets
    discount: float = Field(default=0.99, ge=0, le=1)
    n_step: int = Field(default=5, ge=1, le=100)
    double: bool = True
    gap_increase: float = Field(default=0.0, ge=0, lt=1)
    clip_rewards: bool = True
    life_loss_ends: bool = True
    target_rate: float = Field(default=0.005, gt=0, le=1)
    # Updates
    updates: int = Field(default=4, ge=1, le=1024)
    batch: int = Field(default=32, ge=1, le=8192)
    learning_rate: float = Field(default=5e-4, gt=0)
    final_rate_share: float = Field(default=0.1, ge=0, le=1)
    area_penalty: float = Field(default=0.01, ge=0)
    area_budget: float = Field(default=0.17, ge=0, le=1)
    augment: AugmentSettings = AugmentSettings()
    # Bookkeeping
    evaluate_every: int = Field(default=85_000, ge=1)
    evaluation_games: int = Field(default=4, ge=1, le=1024)
    checkpoint_seconds: float = Field(default=30, ge=0)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        least = PATCH * (4 + 4 * (len(self.network.channels) - 2))
        if any(side % PATCH or side < least for side in (self.frames.height, self.frames.width)):
            raise ValueError(f"frames.height and frames.width must be multiples of {PATCH}, and at least {least}")
        if min(self.network.channels) < 1:
            raise ValueError("network.channels must be positive")
        if self.replay < self.warm_up or self.replay < self.worlds * 2 * (self.n_step + self.frames.stack):
            raise ValueError("replay must hold warm_up steps, and 2 * worlds * (n_step + frames.stack)")
        return self


RECIPES = {"quick": Recipe()}


class Plan(Stored):
    """All that defines a run. It is stored as `run.json`."""

    name: str
    seed: int = Field(ge=0, lt=2**31)
    env: EnvSpec
    recipe: Recipe
    start_from: str | None = None  # another run's folder, whose weights this one begins with


def make_plan(name: str, env: EnvSpec) -> Plan:
    """A named recipe, unchanged, on an environment."""
    if name not in RECIPES:
        raise UnknownNameError("recipe", name, RECIPES)
    return Plan(name=name, seed=0, env=env, recipe=RECIPES[name])


def assign(plan: Plan, assignments: Sequence[str]) -> Plan:
    """Apply `KEY=VALUE` assignments. Keys that start with `env.` set the environment, and the rest the recipe."""
    tree = _tree(plan)
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as batch=64, and got {assignment!r}.")
        known = settings(plan).keys() - {"env.id"}
        if key not in known and key.rpartition(".")[0] != "env.options":
            raise UnknownNameError("setting", key, known)
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch[parent]
        branch[leaf] = _parse(text)
    return plan.changed(env=tree.pop("env"), recipe=tree)


def _parse(text: str) -> Any:
    """JSON where it is JSON, with Python's spelling of the constants too; otherwise a bare word."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def settings(plan: Plan) -> dict[str, Any]:
    """A plan's settings, under the keys that `--set` takes."""
    return _flatten(_tree(plan))


def _tree(plan: Plan) -> dict[str, Any]:
    return plan.recipe.model_dump(mode="json") | {"env": plan.env.model_dump(mode="json")}
