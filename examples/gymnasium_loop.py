"""Play Pong in your own Gymnasium loop.

python examples/gymnasium_loop.py                    with the shipped agent, in this process
python examples/gymnasium_loop.py 127.0.0.1:50051    with a server: attnpolicy serve pong
"""

import sys

import ale_py
import gymnasium

import attnpolicy

gymnasium.register_envs(ale_py)
# The agent decides once in four screens, and sees the brighter of the last two at each pixel.
env = gymnasium.wrappers.MaxAndSkipObservation(gymnasium.make("ALE/Pong-v5", frameskip=1), skip=4)
policy = attnpolicy.connect(sys.argv[1]) if sys.argv[1:] else attnpolicy.load("pong")

with env, policy, policy.episode() as episode:
    frame, _ = env.reset(seed=0)
    score, reward, over = 0.0, 0.0, False
    while not over:
        frame, reward, terminated, truncated, _ = env.step(episode.act(frame, reward=reward).action)
        score, over = score + reward, terminated or truncated
print(f"Score: {score:+.0f}")
