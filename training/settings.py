"""A recipe: an agent and the way it learns, as one value. docs/training.md explains each setting."""

from typing import Literal, Self

from pydantic import Field, JsonValue, model_validator

from attnpolicy.spec import FrameSpec, Settings

DEVICES = ("auto", "cpu", "cuda")
PATCH = 4  # the side, in pixels, of the squares that the encoder embeds and the mask weighs


class FrontEndSettings(Settings):
    front_end: Literal["mask", "fic", "doad", "vadqn", "foveation", "none"] = "mask"
    mask_width: int = Field(default=8, ge=1, le=256)
    mask_floor: float = Field(default=0.1, ge=0, lt=1)
    squash: Literal["sigmoid", "relu", "relu_sigmoid"] | None = None  # None is the paper's own
    shift: bool = True
    gaussian: bool = True
    prior_share: float = Field(default=0.5, ge=0, le=1)
    alpha: float = Field(default=0.69, ge=0, le=1)
    saliency_model: str | None = None  # an ONNX file that stands in for foveation's spectral residual


class SightSettings(FrontEndSettings):
    """What every network has: a view, a front-end and an encoder."""

    backbone: Literal["patches", "nature"] = "patches"
    motion_gain: float = Field(default=3.0, gt=0)
    still_gain: float = Field(default=0.3, gt=0)
    channels: tuple[int, ...] = Field(default=(16, 32), min_length=2, max_length=4)
    hidden: int = Field(default=256, ge=1, le=8192)
    pooled: int = Field(default=0, ge=0, le=1024)  # channels that the dense layer gets from anywhere in the frame


class NetworkSettings(SightSettings):
    dueling: bool = True
    atoms: int = Field(default=1, ge=1, le=1001)
    value_limit: float = Field(default=10.0, gt=0)
    noisy: float = Field(default=0.0, ge=0, le=10)


class ActorSettings(SightSettings):
    memory: int = Field(default=256, ge=0, le=8192)  # the LSTM's units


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
    """What all learners share. A stored run gets the default of any newer setting, so a default never changes."""

    steps: int = Field(default=250_000, ge=1)
    frames: FrameSpec = FrameSpec(height=64, width=64)
    network: SightSettings
    worlds: int = Field(default=32, ge=1, le=1024)
    replay: int = Field(default=150_000, ge=1)
    # Rewards
    discount: float = Field(default=0.99, ge=0, le=1)
    clip_rewards: bool = True
    life_loss_ends: bool = True
    shaping: dict[str, JsonValue] = Field(default_factory=dict)  # environment keywords for the training games alone
    # Updates
    learning_rate: float = Field(default=5e-4, gt=0)
    final_rate_share: float = Field(default=0.1, ge=0, le=1)
    adam_epsilon: float = Field(default=1e-5, gt=0)
    gradient_limit: float = Field(default=0.0, ge=0)
    area_penalty: float = Field(default=0.01, ge=0)
    area_budget: float = Field(default=0.17, ge=0, le=1)
    # Bookkeeping
    evaluate_every: int = Field(default=85_000, ge=1)
    evaluation_games: int = Field(default=4, ge=0, le=1024)
    checkpoint_seconds: float = Field(default=30, ge=0)

    @property
    def horizon(self) -> int:
        """How many later steps a sample needs."""
        return 0

    @property
    def played(self) -> str:
        """Which network is evaluated and exported."""
        return "online"

    @model_validator(mode="after")
    def _frames_fit(self) -> Self:
        network = self.network
        least = PATCH * (4 + 4 * (len(network.channels) - 2) + (network.backbone == "nature"))
        if any(side % PATCH or side < least for side in (self.frames.height, self.frames.width)):
            raise ValueError(f"frames.height and frames.width must be multiples of {PATCH}, and at least {least}")
        if min(network.channels) < 1:
            raise ValueError("network.channels must be positive")
        if self.replay < (room := self.worlds * 2 * (self.horizon + self.frames.stack)):
            raise ValueError(f"replay must hold at least {room} steps, with this many worlds")
        if network.saliency_model and (network.front_end, network.backbone) != ("foveation", "nature"):
            raise ValueError("network.saliency_model needs network.front_end=foveation and network.backbone=nature")
        return self


class QRecipe(Recipe):
    """For the replay Q-learner."""

    learner: Literal["q"] = "q"
    network: NetworkSettings = NetworkSettings()
    # Acting
    explore_steps: int = Field(default=20_000, ge=1)
    explore_hold: int = Field(default=1, ge=1, le=10_000)
    final_epsilon: float = Field(default=0.01, ge=0, le=1)
    raw_share: float = Field(default=0.0, ge=0, le=1)
    # Replay
    warm_up: int = Field(default=3_200, ge=1)
    priority_exponent: float = Field(default=0.5, ge=0, le=1)
    importance_exponent: float = Field(default=0.4, ge=0, le=1)
    final_importance_exponent: float | None = Field(default=None, ge=0, le=1)
    # Targets
    n_step: int = Field(default=5, ge=1, le=100)
    double: bool = True
    gap_increase: float = Field(default=0.0, ge=0, lt=1)
    target_rate: float = Field(default=0.005, gt=0, le=1)
    target_period: int = Field(default=0, ge=0)
    cross_view: bool = False
    # Updates
    updates: int = Field(default=4, ge=1, le=1024)
    batch: int = Field(default=32, ge=1, le=8192)
    augment: AugmentSettings = AugmentSettings()
    spr: SprSettings = SprSettings()
    # Renewal
    awaken_every: int = Field(default=0, ge=0)
    awaken_threshold: float = Field(default=0.1, ge=0, lt=1)
    reset_every: int = Field(default=0, ge=0)
    reset_parts: tuple[Literal["mask", "encoder", "transition", "head"], ...] = ("encoder", "transition", "head")
    renew_share: float = Field(default=1.0, ge=0, le=1)

    @property
    def horizon(self) -> int:
        return max(self.n_step, self.spr.steps)

    @property
    def played(self) -> str:
        """A periodic copy is stale, but a moving average plays better."""
        return "online" if self.target_period else "average"

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.replay < self.warm_up:
            raise ValueError("replay must hold warm_up steps")
        if self.network.front_end == "none" and (self.cross_view or self.raw_share):
            raise ValueError("cross_view and raw_share need a front-end: set them to false and 0")
        return self


class UnrealRecipe(Recipe):
    """For the recurrent actor-critic. An auxiliary task's weight of 0 turns it off."""

    learner: Literal["actor-critic"] = "actor-critic"
    network: ActorSettings = ActorSettings()
    rollout: int = Field(default=20, ge=3, le=1000)
    trace_decay: float = Field(default=0.95, ge=0, le=1)
    entropy_bonus: float = Field(default=0.005, ge=0)
    value_weight: float = Field(default=0.5, ge=0)
    pixel_control: float = Field(default=0.05, ge=0)
    pixel_discount: float = Field(default=0.9, ge=0, le=1)
    value_replay: float = Field(default=0.5, ge=0)
    reward_prediction: float = Field(default=1.0, ge=0)

    @property
    def horizon(self) -> int:
        return self.rollout


class StudentRecipe(Recipe):
    """For `harden`, which fills in the last three. A run goes on only if those are as they were."""

    learner: Literal["distiller"] = "distiller"
    network: NetworkSettings = NetworkSettings()
    steady: bool = True
    own_share: float = Field(default=0.4, ge=0, le=1)
    teacher_share: float = Field(default=0.25, ge=0, le=1)
    temperature: float = Field(default=0.2, gt=0)
    updates: int = Field(default=4, ge=1, le=1024)
    batch: int = Field(default=64, ge=1, le=8192)
    average_rate: float = Field(default=0.01, gt=0, le=1)
    teacher: str = ""
    conditions: tuple[str, ...] = ()
    recording: str | None = None

    @property
    def played(self) -> str:
        return "average"

    @model_validator(mode="after")
    def _fits_a_student(self) -> Self:
        if self.frames.resize != "stretch" or self.network.atoms > 1 or self.network.noisy:
            raise ValueError("a student has frames.resize=stretch, network.atoms=1 and network.noisy=0")
        return self
