"""Time from a frame in hand to its decision, for each shipped agent, kind of map, size of frame and interface."""

import argparse
import itertools
import random
import time
from collections import defaultdict
from contextlib import ExitStack
from queue import SimpleQueue

import cv2
import grpc
import numpy as np
from tables import header, row

import attnpolicy
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.agents import shipped
from attnpolicy.commands import served
from attnpolicy.envs import choose, open_worlds
from attnpolicy.inference_messages import SERVICE as INFERENCE
from attnpolicy.inference_messages import oip
from attnpolicy.rollout import Game, rollout
from attnpolicy.wire import SALIENCY, SERVICE

ROUNDS, SECONDS = 5, 0.06  # short turns in random order, so that the machine's moods touch every cell alike
ATARI, VGA, HD = (160, 210), (640, 480), (1920, 1080)
LOADS = [  # size, episodes in a call, saliency
    (ATARI, 1, None),
    (ATARI, 1, "attention"),
    (ATARI, 1, "sarfa"),
    (ATARI, 32, None),
    (ATARI, 320, None),
    (VGA, 1, None),
    (HD, 1, None),
    (HD, 1, "attention"),
    (HD, 1, "sarfa"),
]


def through(policy):
    episodes = [policy.episode() for _ in range(320)]
    return lambda frames, saliency: policy.act(episodes[: len(frames)], frames, saliency=saliency)


def streaming(channel, method):
    requests = SimpleQueue()
    responses = channel.stream_stream(method)(iter(requests.get, None))
    return lambda request: requests.put(request.SerializeToString()) or next(responses)


def raw_client(channel, model):
    """What a client in another language does: send whole frames."""
    ask = streaming(channel, f"/{SERVICE}/Play")

    def act(frames, saliency):
        request = pb.PlayRequest(model=model)
        for number, frame in enumerate(frames):
            wire = {"encoding": pb.ENCODING_RGB, "height": len(frame), "width": frame.shape[1], "data": frame.tobytes()}
            request.steps.add(episode=number, frame=wire, saliency=SALIENCY[saliency])
        return pb.PlayResponse.FromString(ask(request))

    return act


def inference_client(channel, model):
    """One sequence of the Open Inference Protocol."""
    ask, steps = channel.unary_unary(f"/{INFERENCE.full_name}/ModelInfer"), itertools.count()

    def act(frames, saliency):
        request = oip.ModelInferRequest(model_name=model, raw_input_contents=[frames[0].tobytes()])
        request.inputs.add(name="frame", datatype="UINT8", shape=[1, *frames[0].shape])
        request.parameters["sequence_id"].int64_param = 1
        request.parameters["sequence_start"].bool_param = not next(steps)
        request.outputs.add(name="action")
        if saliency:
            request.outputs.add(name="saliency")
            request.parameters["saliency"].string_param = saliency
        return oip.ModelInferResponse.FromString(ask(request.SerializeToString()))

    return act


def measure(name, loads, interfaces):
    """Each round trip's milliseconds, by load and interface."""
    local = attnpolicy.load(name)
    with open_worlds(choose(local.spec, max_steps=100), 1) as worlds:
        played = [steps[0].frame for steps in rollout(local, worlds, [Game(0)])][-32:]
    frames = {load: [cv2.resize(played[at % 32], load[0]) for at in range(load[1])] for load in loads}
    times = defaultdict(list)
    with ExitStack() as stack:
        address = stack.enter_context(served(name))
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        channel = stack.enter_context(grpc.insecure_channel(address.removeprefix("grpc://"), options))
        remote = stack.enter_context(attnpolicy.connect(address))
        clients = [through(local), through(remote), raw_client(channel, ""), inference_client(channel, local.name)]
        cells = [(load, at) for load in loads for at in range(interfaces) if at < 3 or load[1] == 1]
        slow = [cell for cell in cells if cell[0][2] == "sarfa"]  # first: a server slows these for recent actions
        for group in [slow] * ROUNDS + [[cell for cell in cells if cell not in slow]] * ROUNDS:
            for load, at in random.sample(group, len(group)):
                clients[at](frames[load], load[2])  # warm up
                end = time.perf_counter() + SECONDS * interfaces
                while (began := time.perf_counter()) < end:
                    clients[at](frames[load], load[2])
                    times[load, at].append(1000 * (time.perf_counter() - began))
    return times


def label(size, count, saliency):
    return f"{count} of {size[0]}x{size[1]}" + (f", {saliency}" if saliency else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=sorted(shipped(), key=lambda name: (name != "pong", name)))
    names = parser.parse_args().policies
    times = measure(names[0], LOADS, 4)
    header(f"`{names[0]}`, p50 / p99 in ms", "Library", "gRPC, Python client", "gRPC, raw frames", "Open Inference")
    for load in LOADS:
        figures = (
            times[load, at] and "{:.2f} / {:.2f}".format(*np.percentile(times[load, at], [50, 99])) for at in range(4)
        )
        row(label(*load), *(figure or "" for figure in figures))
    loads = [*LOADS[:4], *LOADS[-3:]]
    header("p50 in ms: library / gRPC", *(label(*load) for load in loads))
    for name in names[1:]:
        times = measure(name, loads, 2)
        row(f"`{name}`", *(" / ".join(f"{np.median(times[load, at]):.2f}" for at in range(2)) for load in loads))


if __name__ == "__main__":
    main()
