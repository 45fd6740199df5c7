"""Time from a frame in hand to its decision, in this process and over gRPC on loopback."""

import argparse
import random
import time
from collections import defaultdict
from contextlib import ExitStack
from queue import SimpleQueue

import cv2
import grpc
import numpy as np

import attnpolicy
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.commands import served
from attnpolicy.envs import choose, open_worlds
from attnpolicy.rollout import Game, rollout
from attnpolicy.wire import SALIENCY, SERVICE

ROUNDS, SECONDS = 7, 0.15  # short turns in random order, so that the machine's moods touch every cell alike
LOADS = [  # height, width, episodes in a call, saliency
    (210, 160, 1, None),
    (210, 160, 1, "attention"),
    (210, 160, 32, None),
    (480, 640, 1, None),
    (1080, 1920, 1, None),
    (1080, 1920, 1, "attention"),
]


def through(policy):
    episodes = [policy.episode() for _ in range(32)]
    return lambda frames, saliency: policy.act(episodes[: len(frames)], frames, saliency=saliency)


def raw_client(channel):
    """What a client in another language does: send whole frames."""
    requests = SimpleQueue()
    play = channel.stream_stream(f"/{SERVICE}/Play", pb.PlayRequest.SerializeToString, pb.PlayResponse.FromString)
    responses = play(iter(requests.get, None))

    def act(frames, saliency):
        request = pb.PlayRequest()
        for number, frame in enumerate(frames):
            wire = {"encoding": pb.ENCODING_RGB, "height": len(frame), "width": frame.shape[1], "data": frame.tobytes()}
            request.steps.add(episode=number, frame=wire, saliency=SALIENCY[saliency])
        requests.put(request)
        return next(responses)

    return act


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", nargs="?", default="pong")
    name = parser.parse_args().policy
    local = attnpolicy.load(name)
    with open_worlds(choose(local.spec, max_steps=100), 1) as worlds:
        played = [steps[0].frame for steps in rollout(local, worlds, [Game(0)])][-32:]
    frames = {load: [cv2.resize(frame, load[1::-1]) for frame in played[: load[2]]] for load in LOADS}
    times = defaultdict(list)
    with ExitStack() as stack:
        address = stack.enter_context(served(name))
        clients = {
            "In process": through(local),
            "gRPC, Python client": through(stack.enter_context(attnpolicy.connect(address))),
            "gRPC, raw frames": raw_client(stack.enter_context(grpc.insecure_channel(address.removeprefix("grpc://")))),
        }
        cells = [(load, client) for load in LOADS for client in clients]
        for _ in range(ROUNDS):
            for load, client in random.sample(cells, len(cells)):
                clients[client](frames[load], load[3])  # warm up
                end = time.perf_counter() + SECONDS
                while (began := time.perf_counter()) < end:
                    clients[client](frames[load], load[3])
                    times[load, client].append(1000 * (time.perf_counter() - began))
    print(f"| Call, p50 / p99 in ms | {' | '.join(clients)} |\n|{' --- |' * (len(clients) + 1)}")
    for load in LOADS:
        height, width, count, saliency = load
        label = f"{count} of {width}x{height}" + (", with its map" if saliency else "")
        figures = ["{:.2f} / {:.2f}".format(*np.percentile(times[load, client], [50, 99])) for client in clients]
        print(f"| {label} | {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
