"""A recipe: an agent and the way it learns, as one value. docs/training.md explains each setting."""

from typing import Literal, Self

from pydantic import Field, model_validator

from attnpolicy.spec import FrameSpec, Settings

PATCH = 4  # the side, in pixels, of the squares that the encoder embeds and the mask weighs
FRONT_END_SETTINGS = {"front_end", "mask_width", "mask_floor", "squash", "shift", "gaussian", "prior_share"}


class NetworkSettings(Settings):
    backbone: Literal["patches", "nature"] = "patches"
    front_end: Literal["mask", "fic", "doad", "vadqn", "none"] = "mask"
    mask_width: int = Field(default=8, ge=1, le=256)
    mask_floor: float = Field(default=0.1, ge=0, lt=1)
    squash: Literal["sigmoid", "relu", "relu_sigmoid"] | None = None  # None is the paper's own
    shift: bool = True
    gaussian: bool = True
    prior_share: float = Field(default=0.5, ge=0, le=1)
    motion_gain: float = Field(default=3.0, gt=0)
    channels: tuple[int, ...] = Field(default=(16, 32), min_length=2, max_length=4)
    hidden: int = Field(default=256, ge=1, le=8192)
    dueling: bool = True
    atoms: int = Field(default=1, ge=1, le=1001)
    value_limit: float = Field(default=10.0, gt=0)
    noisy: float = Field(default=0.0, ge=0, le=10)


class AugmentSettings(Settings):
    noise: float = Field(default=0.0, ge=0, le=1)
    tone: float = Field(default=0.0, ge=0, le=10)
    shift: int = Field(default=0, ge=0, le=64)
    intensity: float = Field(default=0.0, ge=0, le=0.5)


class SprSettings(Settings):
    steps: int = Field(default=0, ge=0, le=20)
    weight: float = Field(default=5.0, ge=0)
    share: float = Field(default=1.0, gt=0, le=1)
    projection: int = Field(default=0, ge=0, le=8192)
    two_stage: bool = False
    mask_stages: tuple[Literal[1, 2], ...] = (1, 2)


class Recipe(Settings):
    """A stored run gets the default of any setting that is newer than it, so a default never changes."""

    steps: int = Field(default=250_000, ge=1)
    frames: FrameSpec = FrameSpec(height=64, width=64)
    network: NetworkSettings = NetworkSettings()
    # Acting
    worlds: int = Field(default=32, ge=1, le=1024)
    explore_steps: int = Field(default=20_000, ge=1)
    explore_hold: int = Field(default=1, ge=1, le=10_000)
    final_epsilon: float = Field(default=0.01, ge=0, le=1)
    raw_share: float = Field(default=0.0, ge=0, le=1)
    # Replay
    replay: int = Field(default=150_000, ge=1)
    warm_up: int = Field(default=3_200, ge=1)
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    importance_exponent: float = Field(default=0.4, ge=0, le=1)
    final_importance_exponent: float | None = Field(default=None, ge=0, le=1)
    # Targets
    discount: float = Field(default=0.99, ge=0, le=1)
    n_step: int = Field(default=5, ge=1, le=100)
    double: bool = True
    gap_increase: float = Field(default=0.0, ge=0, lt=1)
    clip_rewards: bool = True
    life_loss_ends: bool = True
    target_rate: float = Field(default=0.005, gt=0, le=1)
    target_period: int = Field(default=0, ge=0)
    cross_view: bool = False
    # Updates
    updates: int = Field(default=4, ge=1, le=1024)
    batch: int = Field(default=32, ge=1, le=8192)
    learning_rate: float = Field(default=5e-4, gt=0)
    final_rate_share: float = Field(default=0.1, ge=0, le=1)
    adam_epsilon: float = Field(default=1e-5, gt=0)
    gradient_limit: float = Field(default=0.0, ge=0)
    area_penalty: float = Field(default=0.01, ge=0)
    area_budget: float = Field(default=0.17, ge=0, le=1)
    augment: AugmentSettings = AugmentSettings()
    spr: SprSettings = SprSettings()
    # Renewal
    awaken_every: int = Field(default=0, ge=0)
    awaken_threshold: float = Field(default=0.1, ge=0, lt=1)
    reset_every: int = Field(default=0, ge=0)
    reset_parts: tuple[Literal["mask", "encoder", "transition", "head"], ...] = ("encoder", "transition", "head")
    renew_share: float = Field(default=1.0, ge=0, le=1)
    # Bookkeeping
    evaluate_every: int = Field(default=85_000, ge=1)
    evaluation_games: int = Field(default=4, ge=1, le=1024)
    checkpoint_seconds: float = Field(default=30, ge=0)

    @property
    def horizon(self) -> int:
        """How many later steps a sample needs."""
        return max(self.n_step, self.spr.steps)

    @property
    def played(self) -> str:
        """Which network is evaluated and exported. A periodic copy is stale, but a moving average plays better."""
        return "online" if self.target_period else "average"

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        least = PATCH * (4 + 4 * (len(self.network.channels) - 2) + (self.network.backbone == "nature"))
        if any(side % PATCH or side < least for side in (self.frames.height, self.frames.width)):
            raise ValueError(f"frames.height and frames.width must be multiples of {PATCH}, and at least {least}")
        if min(self.network.channels) < 1:
            raise ValueError("network.channels must be positive")
        if self.replay < self.warm_up or self.replay < self.worlds * 2 * (self.horizon + self.frames.stack):
            raise ValueError("replay must hold warm_up steps, and 2 * worlds * (n_step + frames.stack)")
        if self.network.front_end == "none" and (self.cross_view or self.raw_share):
            raise ValueError("cross_view and raw_share need a front-end: set them to false and 0")
        return self
