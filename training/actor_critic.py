"""UNREAL's network (Jaderberg et al. 2017), and the heads of its auxiliary tasks."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from attnpolicy.spec import FrameSpec

from .networks import Network
from .settings import ActorSettings

PREDICTION_FRAMES = 3


class ActorCritic(Network):
    """An LSTM reads the encoder's features with the previous action and reward. Its values are the actor's logits.

    The state is the LSTM's output, its cell, and the previous action as one-hot. An episode starts from zeros.
    """

    def __init__(self, frames: FrameSpec, settings: ActorSettings, actions: int) -> None:
        super().__init__(frames, settings)
        self.actions, self.memory = actions, settings.memory
        self.width = self.memory or settings.hidden
        for layer in self.encoder.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.orthogonal_(layer.weight, 2**0.5)
        if self.memory:
            self.state_size = 2 * self.memory + actions
            self.entering = nn.Linear(settings.hidden + actions + 1, 4 * self.memory)
            self.recurring = nn.Linear(self.memory, 4 * self.memory, bias=False)
            nn.init.ones_(self.entering.bias[self.memory : 2 * self.memory])  # at first it forgets little
        self.actor, self.critic = nn.Linear(self.width, actions), nn.Linear(self.width, 1)
        nn.init.orthogonal_(self.actor.weight, 0.01)
        nn.init.zeros_(self.actor.bias)

    def _gates(self, features: Tensor, state: Tensor, reward: Tensor) -> Tensor:
        """What the gates get from outside the LSTM."""
        given = torch.cat([features, state[..., 2 * self.memory :], reward.clamp(-1, 1)[..., None]], dim=-1)
        gates: Tensor = self.entering(given)
        return gates

    def _cell(self, gates: Tensor, output: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
        opened, fresh = (gates + self.recurring(output)).split([3 * self.memory, self.memory], dim=1)
        write, keep, read = opened.sigmoid().split([self.memory] * 3, dim=1)
        cell = keep * cell + write * fresh.tanh()
        return read * cell.tanh(), cell

    def unroll(self, features: Tensor, states: Tensor, rewards: Tensor, starts: Tensor) -> Tensor:  # each [T, B, ...]
        """The LSTM's outputs, from the first of the stored `states`. It is wiped where an episode starts."""
        if not self.memory:
            return features
        output, cell = states[0, :, : 2 * self.memory].chunk(2, dim=1)
        outputs = []
        for gates, kept in zip(self._gates(features, states, rewards), (~starts).float()[..., None], strict=True):
            output, cell = self._cell(gates, output * kept, cell * kept)
            outputs.append(output)
        return torch.stack(outputs)

    def forward(self, observations: Tensor, *carried: Tensor, sample: float = 0) -> tuple[Tensor | None, ...]:
        """With `sample`, the logits get Gumbel noise, so that the largest is a draw from the policy."""
        view = self.view(observations)
        attention = self.attend(view)
        output = self.encoder(self.encoder.grid(view, attention))
        if self.memory:
            state, reward = carried
            before = state[:, : self.memory], state[:, self.memory : 2 * self.memory]
            output, cell = self._cell(self._gates(output, state, reward), *before)
        logits = self.actor(output)
        if sample:
            logits = logits - torch.empty_like(logits).exponential_().clamp_(min=1e-20).log()
        if not self.memory:
            return logits, self.shown(attention)
        chosen = logits.argmax(dim=1, keepdim=True) == torch.arange(self.actions, device=logits.device)
        return logits, self.shown(attention), torch.cat([output, cell, chosen.float()], dim=1)


class PixelControl(nn.Module):
    """Dueling Q-values for changing each cell of the picture."""

    def __init__(self, network: ActorCritic) -> None:
        super().__init__()
        channels, rows, columns = network.encoder.shape
        self.shape, self.cells = (rows, columns, channels), (2 * rows + 2, 2 * columns + 2)
        self.spread = nn.Linear(network.width, network.encoder.shape.numel())
        self.draw = nn.ConvTranspose2d(channels, 1 + network.actions, 4, stride=2)

    def forward(self, outputs: Tensor) -> Tensor:  # [B, width] -> [B, actions, *cells]
        maps: Tensor = self.draw(F.relu(self.spread(outputs)).reshape(-1, *self.shape).permute(0, 3, 1, 2)).contiguous()
        return maps[:, 1:] + (maps[:, :1] - maps[:, 1:].mean(dim=1, keepdim=True))


def reward_predictor(network: ActorCritic) -> nn.Module:
    """From the encodings of three frames in a row to the sign of the next reward."""
    return nn.Linear(PREDICTION_FRAMES * network.encoder.shape.numel(), 3)
