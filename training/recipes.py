"""The named recipes, and the plan of a run."""

import json
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import Field, model_validator

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.spec import EnvSpec, FrameSpec, Stored

from .settings import (
    ActorSettings,
    AugmentSettings,
    NetworkSettings,
    QRecipe,
    Recipe,
    SprSettings,
    StudentRecipe,
    UnrealRecipe,
)

AnyRecipe = QRecipe | UnrealRecipe | StudentRecipe
Varied = TypeVar("Varied", bound=Recipe)


def _vary(recipe: Varied, network: dict[str, object] | None = None, **changes: object) -> Varied:
    return recipe.changed(network=recipe.network.changed(**network or {}), **changes)


_QUICK = _vary(QRecipe(), {"mask_floor": 0.05}, explore_hold=200, area_penalty=0.1, area_budget=0.11)
_QUICK_PAPER = _vary(_QUICK, area_penalty=0)
_DQN = QRecipe(
    steps=10_000_000,
    frames=FrameSpec(height=84, width=84),
    network=NetworkSettings(backbone="nature", front_end="none", channels=(32, 64, 64), hidden=512, dueling=False),
    explore_steps=1_000_000,
    final_epsilon=0.05,
    replay=1_000_000,
    warm_up=50_000,
    priority_exponent=0,
    n_step=1,
    double=False,
    target_period=10_000,
    updates=8,
    learning_rate=1e-4,
    final_rate_share=1,
    adam_epsilon=1e-8,
    gradient_limit=10,
    area_penalty=0,
    evaluate_every=500_000,
    evaluation_games=10,
)
_RAINBOW = _vary(
    _DQN,
    {"dueling": True, "atoms": 51, "noisy": 0.5},
    explore_steps=1,
    final_epsilon=0,
    warm_up=20_000,
    priority_exponent=0.5,
    final_importance_exponent=1,
    n_step=3,
    double=True,
    target_period=8_000,
    learning_rate=6.25e-5,
    adam_epsilon=1.5e-4,
)
_SHORT = _vary(_RAINBOW, steps=100_000, replay=100_000, warm_up=2_000, worlds=4, updates=8, evaluate_every=20_000)
_SPR = _vary(
    _SHORT,
    {"hidden": 256},
    n_step=10,
    target_period=0,
    target_rate=1,
    learning_rate=1e-4,
    augment=AugmentSettings(shift=4, intensity=0.05),
    spr=SprSettings(steps=5),
)
_UNREAL = UnrealRecipe(
    steps=1_000_000,
    frames=FrameSpec(height=84, width=84, colour="rgb", stack=1),
    network=ActorSettings(backbone="nature", front_end="none"),
    worlds=8,
    replay=16_000,
    gradient_limit=1,
    area_penalty=0,
    evaluate_every=200_000,
    evaluation_games=8,
)
_DESCRIBED: dict[str, tuple[AnyRecipe, str]] = {
    "quick": (_QUICK, "A small Q-learner with a coarse mask, sized for two cores"),
    "quick-fic": (
        _vary(_QUICK_PAPER, {"front_end": "fic"}, awaken_every=10_000, awaken_threshold=0.025, renew_share=0.5),
        "quick with FIC's mask, shift and awakening",
    ),
    "quick-doad": (
        _vary(
            _QUICK_PAPER,
            {"front_end": "doad", "mask_width": 4},
            spr=SprSettings(steps=2, weight=0.01, share=0.125, projection=64, two_stage=True),
            reset_every=20_000,
            renew_share=0.1,
        ),
        "quick with DOAD's mask, two-stage SPR and resets",
    ),
    "quick-vadqn": (
        _vary(_QUICK_PAPER, {"front_end": "vadqn"}, double=False, cross_view=True, raw_share=0.5),
        "quick with VADQN's prior, self-attention and cross-view loss",
    ),
    "dqn": (_DQN, "DQN on the Nature CNN, as the attention papers run it"),
    "ddqn": (_vary(_DQN, double=True), "dqn with double Q-learning"),
    "naive": (
        _vary(_DQN, {"front_end": "fic", "mask_width": 32, "shift": False, "squash": "relu"}),
        "dqn with the plain ReLU mask that FIC and DOAD criticise",
    ),
    "rainbow": (_RAINBOW, "Double, dueling, noisy, prioritised, categorical, 3-step"),
    "spr": (_SPR, "Data-efficient Rainbow that predicts its own features"),
    "sprsr": (_vary(_SPR, reset_every=20_000, reset_parts=("head",)), "spr with periodic resets"),
    "fic": (
        _vary(_SHORT, {"front_end": "fic", "mask_width": 32}, final_epsilon=0.01, awaken_every=1_000),
        "Rainbow with a shifted mask, whose dormant units are awakened",
    ),
    "fic-racing": (
        _vary(
            _DQN,
            {"front_end": "fic", "mask_width": 32},
            frames=FrameSpec(height=96, width=96, colour="rgb"),
            steps=1_000_000,
            replay=100_000,
            clip_rewards=False,
            awaken_every=1_000,
        ),
        "dqn with FIC on stacks of RGB frames, for CarRacing-v3",
    ),
    "doad": (
        _vary(
            _SPR,
            {"front_end": "doad", "mask_width": 32, "hidden": 512},
            spr=SprSettings(steps=5, projection=512, two_stage=True),
            target_rate=0.01,
            reset_every=20_000,
        ),
        "spr with a mask that hides nothing, two stages and resets",
    ),
    "vadqn": (
        _vary(_DQN, {"front_end": "vadqn"}, cross_view=True, raw_share=0.5),
        "dqn with a spectral prior, self-attention and a cross-view loss",
    ),
    "unreal": (_UNREAL, "A recurrent actor-critic with three auxiliary tasks"),
    "attentive-unreal": (_vary(_UNREAL, {"front_end": "foveation"}), "unreal on frames foveated by a saliency map"),
}
STUDENT = StudentRecipe(
    steps=160_000,
    network=NetworkSettings(channels=(24, 32), mask_floor=0.05),
    replay=100_000,
    learning_rate=1.5e-3,
    final_rate_share=0.03,
    area_penalty=0.1,
    area_budget=0.2,
    evaluation_games=0,
)
RECIPES = {name: recipe for name, (recipe, _) in _DESCRIBED.items()}
DESCRIPTIONS = {name: description for name, (_, description) in _DESCRIBED.items()}
FIXED = {"env.id", "learner", "teacher", "conditions", "recording"}  # stored with a plan, but not for --set
ATARI_100K = (
    *("steps=100000", "replay=100000", "life_loss_ends=true", "evaluate_every=100000", "evaluation_games=100"),
    *("env.max_steps=27000", "env.atari.frame_skip=4", "env.atari.sticky_actions=0", "env.atari.noop_max=30"),
)


class Plan(Stored):
    """All that defines a run. It is stored as `run.json`."""

    name: str
    seed: int = Field(ge=0, lt=2**31)
    env: EnvSpec
    recipe: AnyRecipe = Field(discriminator="learner")
    start_from: str | None = None  # another run's folder, whose weights this one begins with

    @model_validator(mode="before")
    @classmethod
    def _name_learner(cls, fields: Any) -> Any:
        """A stored recipe that names no learner is the Q-learner's."""
        if isinstance(fields, dict) and isinstance(fields.get("recipe"), dict):
            return fields | {"recipe": {"learner": "q"} | fields["recipe"]}
        return fields


def find_recipe(name: str) -> AnyRecipe:
    if name not in RECIPES:
        raise UnknownNameError("recipe", name, RECIPES)
    return RECIPES[name]


def make_plan(name: str, env: EnvSpec) -> Plan:
    """A named recipe, unchanged, on an environment."""
    return Plan(name=name, seed=0, env=env, recipe=find_recipe(name))


def assignment(key: str, value: object) -> str:
    """A setting, as `--set` takes it."""
    return f"{key}={json.dumps(value, separators=(',', ':'))}"


def assign(plan: Plan, assignments: Sequence[str]) -> Plan:
    """Apply `KEY=VALUE` assignments. Keys that start with `env.` set the environment, and the rest the recipe."""
    tree = _tree(plan)
    for typed in assignments:
        key, equals, text = (part.strip() for part in typed.partition("="))
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as batch=64, and got {typed!r}.")
        known = settings(plan).keys() - FIXED
        if key not in known and key.rpartition(".")[0] not in ("env.options", "shaping"):
            raise UnknownNameError("setting", key, known)
        *parents, leaf = key.split(".")
        branch = tree
        for parent in parents:
            branch = branch[parent]
        branch[leaf] = _parse(text)
    env = plan.env.changed(**tree.pop("env"))
    return plan.changed(env=env, recipe=plan.recipe.changed(**tree))


def _parse(text: str) -> Any:
    """JSON where it is JSON, with Python's spelling of the constants too; otherwise a bare word."""
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def settings(plan: Plan) -> dict[str, Any]:
    """A plan's settings, under the keys that `--set` takes."""
    return flatten(_tree(plan))


def differences(stored: Plan, plan: Plan) -> str:
    """What sets two plans apart, in words; empty if nothing does."""
    old, new = (settings(p) | {"recipe": p.name, "seed": p.seed, "start_from": p.start_from} for p in (stored, plan))
    changes = [f"{key} was {old.get(key)}, not {new.get(key)}" for key in old | new if old.get(key) != new.get(key)]
    return "; ".join(changes[:5])


def _tree(plan: Plan) -> dict[str, Any]:
    return plan.recipe.model_dump(mode="json") | {"env": plan.env.model_dump(mode="json")}
