"""Drive from a camera in real time: always act on the newest frame, and never on a stale answer.

python examples/camera_loop.py 127.0.0.1:50051 0           the first camera; start `attnpolicy serve pong` first
python examples/camera_loop.py 127.0.0.1:50051 clip.mp4    a video, at its own speed
"""

import asyncio
import itertools
import sys

import cv2

import attnpolicy

DEADLINE = 0.1  # seconds that an action stays useful


async def decide(episode, frame, number):
    try:
        decision = await episode.act(frame, encoding="bgr", frame_id=number, deadline=DEADLINE)
    except attnpolicy.StaleError as error:  # dropped for a newer frame, or late: a robot would hold still
        print(error)
    else:
        print(f"Frame {decision.frame_id}: {episode.policy.spec.actions[decision.action]}")


async def main(address, source):
    camera = cv2.VideoCapture(int(source) if source.isdigit() else source)
    if not camera.isOpened():
        sys.exit(f"Cannot open {source}")
    pause = 0 if source.isdigit() else 1 / camera.get(cv2.CAP_PROP_FPS)
    policy = await attnpolicy.connect_async(address, real_time=True)
    async with policy, policy.episode() as episode, asyncio.TaskGroup() as decisions:
        for number in itertools.count():
            found, frame = await asyncio.to_thread(camera.read)
            if not found:
                break
            decisions.create_task(decide(episode, frame, number))  # the camera does not wait for the answer
            await asyncio.sleep(pause)


try:
    asyncio.run(main(*sys.argv[1:3]))
except* attnpolicy.AttnPolicyError as errors:
    sys.exit(str(errors.exceptions[0]))
