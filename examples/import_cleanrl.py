"""Turn a CleanRL-style PPO agent for Atari into a policy file.

python examples/import_cleanrl.py agent.pt policy.onnx [ALE/Pong-v5]

agent.pt is what `torch.save(agent.state_dict(), "agent.pt")` wrote.
"""

import sys

import torch
from torch import nn

from attnpolicy.importing import import_torch


class Agent(nn.Module):
    """Replace this with your own class. Like CleanRL's, it has no `forward`, and its caller divides pixels by 255."""

    def __init__(self, actions: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after, size, stride in ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)):
            layers += [nn.Conv2d(before, after, size, stride), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU())
        self.actor, self.critic = nn.Linear(512, actions), nn.Linear(512, 1)


def main(checkpoint: str, output: str, env: str = "ALE/Pong-v5") -> None:
    weights = torch.load(checkpoint, map_location="cpu", weights_only=True)
    agent = Agent(actions=len(weights["actor.bias"]))
    agent.load_state_dict(weights)
    imported = import_torch(
        nn.Sequential(agent.network, agent.actor),  # frames in, logits out
        output,
        input_shape=(4, 84, 84),
        pixel_range=1,  # 255 for a network whose `forward` does the dividing
        padding="repeat",  # Gymnasium's frame stack starts with copies of the first frame
        env=env,
        auto_fire=True,  # as FireResetEnv does
    )
    print(f"Wrote {imported.path}. Next: attnpolicy play {imported.path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
