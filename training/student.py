"""The network that `harden` trains: it steadies each frame, and then attends and decides as `quick` does."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.spec import FrameSpec

from .networks import QNetwork
from .settings import PATCH, StudentRecipe

UNIT = 0.1  # of movement, where the frame runs from -1 to 1


class Grid(nn.Module):
    """Where 2 by 3 matrices take each pixel. It is linear in their six numbers, so a whole batch is one product.

    Places stop at the outermost pixels, which repeats the edge: ONNX Runtime's own way to do so takes twice as long.
    """

    places: Tensor
    edge: Tensor

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.shape = -1, height, width, 2
        places = F.affine_grid(torch.eye(6).reshape(6, 2, 3), [6, 1, height, width], align_corners=False)
        self.register_buffer("places", places.flatten(1), persistent=False)
        self.register_buffer("edge", 1 - 1 / torch.tensor([width, height]).repeat(height * width), persistent=False)

    def forward(self, matrix: Tensor) -> Tensor:  # [B, 6] or [B, 2, 3] -> [B, height, width, 2]
        return (matrix.reshape(-1, 6) @ self.places).minimum(self.edge).maximum(-self.edge).reshape(self.shape)


class Steadier(nn.Module):
    """Guesses from one frame how the camera has moved, and whether the picture is a negative, and undoes both.

    A guess is seven numbers: what a 2 by 3 matrix from the usual view to this one adds to the identity, in `UNIT`s,
    and a logit. Where the usual view is not fixed, the best guess is no movement, and it learns that.
    """

    identity: Tensor

    def __init__(self, frames: FrameSpec) -> None:
        super().__init__()
        self.frames = frames
        cells = [(side // PATCH - 2) // 2 for side in (frames.height, frames.width)]
        self.embed, self.look = nn.Linear(frames.channels * PATCH**2, 16), nn.Conv2d(16, 16, 4, 2)
        self.guess = nn.Sequential(nn.Linear(16 * cells[0] * cells[1], 128), nn.ReLU(True), nn.Linear(128, 7))
        for weights in self.guess[-1].parameters():
            nn.init.zeros_(weights)
        self.register_buffer("identity", torch.eye(2, 3), persistent=False)
        self.grid = Grid(frames.height, frames.width)

    def forward(self, frames: Tensor) -> Tensor:  # [B, channels, h, w] -> [B, 7]
        channels, height, width = self.frames.frame_shape
        standard = F.layer_norm(frames.float(), self.frames.frame_shape, eps=1.0)
        if torch.compiler.is_exporting():  # each runtime is three times as quick in its own way
            patches = F.conv2d(standard, self.embed.weight.reshape(-1, channels, PATCH, PATCH), self.embed.bias, PATCH)
        else:
            cut = standard.reshape(-1, channels, height // PATCH, PATCH, width // PATCH, PATCH)
            patches = self.embed(cut.permute(0, 2, 4, 1, 3, 5).flatten(3)).permute(0, 3, 1, 2)
        guess: Tensor = self.guess(self.look(patches.relu()).relu().permute(0, 2, 3, 1).flatten(1))
        return guess

    def steady(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frames as they would usually look, and the matrices that were undone."""
        guess = self(frames)
        matrix = self.identity + UNIT * guess[:, :6].reshape(-1, 2, 3).clamp(-4, 4)  # so that it has an inverse
        steadied = F.grid_sample(frames.float(), self.grid(matrix), align_corners=False)
        return torch.where(guess[:, 6:, None, None] > 0, 255 - steadied, steadied), matrix

    def around(self, core: Callable[[Tensor], tuple[Tensor | None, ...]], stacks: Tensor) -> tuple[Tensor | None, ...]:
        """Give a network steadied stacks, and lay its map back on the newest frame as it came."""
        steadied, matrix = self.steady(stacks.reshape(-1, *self.frames.frame_shape))
        values, *maps = core(steadied.reshape(-1, *self.frames.observation_shape))
        if not maps or maps[0] is None:
            return values, *maps
        a, b, x, c, d, y = matrix.reshape(-1, self.frames.stack, 6)[:, -1].split([1] * 6, dim=1)
        inverse = torch.cat([d, -b, b * y - d * x, -c, a, c * x - a * y], dim=1) / (a * d - b * c)
        laid = F.grid_sample(maps[0][:, None], self.grid(inverse), padding_mode="border", align_corners=False)
        return values, laid.squeeze(1)


class Student(QNetwork):
    """Its values are logits."""

    def __init__(self, recipe: StudentRecipe, actions: int) -> None:
        super().__init__(recipe.frames, recipe.network, actions)
        self.steadier = Steadier(recipe.frames) if recipe.steady else None

    def forward(self, observations: Tensor, *, raw_share: float = 0) -> tuple[Tensor | None, ...]:
        core = partial(super().forward, raw_share=raw_share)
        return self.steadier.around(core, observations) if self.steadier else core(observations)
