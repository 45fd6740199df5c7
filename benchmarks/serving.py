"""Our server beside Triton, MLServer, a plain grpcio server and a websocket server, on the same weights (Linux).

A round trip runs from a raw frame in hand to its action, and its map at the frame's size if one is asked for. Peers'
clients are bare stubs that shrink and stack frames with OpenCV. Each peer runs at several settings, and each cell shows
its best. The websocket server needs `pip install websockets msgpack`. Triton and MLServer each need their own
environment: `pip install nvidia-pytriton onnxruntime`, and `pip install mlserver onnxruntime uvloop==0.21.0`.
"""

import argparse
import asyncio
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import grpc
import msgpack
import numpy as np
import websockets.asyncio.client
import websockets.sync.client
from tritonclient.grpc import service_pb2 as oip

import attnpolicy
from attnpolicy.agents import find
from attnpolicy.envs import choose, open_worlds
from attnpolicy.rollout import Game, rollout

MANY = 32
LOADS = {"one": (1, 1), "clients": (MANY, 1), "vector": (1, MANY)}  # connections, and episodes on each
INFER = "/inference.GRPCInferenceService/ModelInfer"
CHANNEL = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]  # a connection for each client


class PeerClient:
    """What a peer's user has to write: the policy's preprocessing, and the request."""

    def __init__(self, kind, spec, count):
        self.kind, self.spec = kind, spec
        self.stacks = np.zeros((count, *spec.frames.observation_shape), np.uint8)

    def request(self, frames, saliency):
        self.stacks[:, :-1] = self.stacks[:, 1:]
        for stack, frame in zip(self.stacks, frames, strict=True):
            grey = cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)
            stack[-1] = cv2.resize(grey, stack.shape[:0:-1], interpolation=cv2.INTER_AREA)
        names, data = ["values", "attention"] if saliency else ["values"], self.stacks.tobytes()
        if self.kind == "websocket":
            return msgpack.packb([names, data])
        request = oip.ModelInferRequest(model_name="policy", outputs=[{"name": name} for name in names])
        if self.kind == "mlserver":
            request.inputs.add(name="observation", datatype="BYTES", shape=[1]).contents.bytes_contents.append(data)
        else:
            request.inputs.add(name="observation", datatype="UINT8", shape=self.stacks.shape)
            request.raw_input_contents.append(data)
        return request.SerializeToString()

    def actions(self, reply, frames):
        if self.kind == "websocket":
            outputs = msgpack.unpackb(reply)
        else:
            response = oip.ModelInferResponse.FromString(reply)
            outputs = response.raw_output_contents or [out.contents.bytes_contents[0] for out in response.outputs]
        values, *maps = sorted((np.frombuffer(output, np.float32) for output in outputs), key=len)
        grids = maps[0].reshape(len(frames), self.spec.frames.height // 4, -1) if maps else []
        aligned = [cv2.resize(grid, frames[0].shape[1::-1]) for grid in grids]
        return values.reshape(len(frames), -1).argmax(axis=1).tolist(), aligned


def task_on(policy):
    episode = policy.episode()
    return lambda frames, saliency: episode.act(frames[0], saliency=saliency)


async def open_client(stack, kind, address, spec, count, blocking):
    """Return a function, blocking or not, from `count` frames and a kind of map to their decisions."""
    if kind == "attnpolicy" and blocking:
        policy = stack.enter_context(attnpolicy.connect(address))
        episodes = [policy.episode() for _ in range(count)]
        return lambda frames, saliency: policy.act(episodes, frames, saliency=saliency)
    if kind == "attnpolicy":
        return task_on(await stack.enter_async_context(await attnpolicy.connect_async(address)))
    client, plain = PeerClient(kind, spec, count), {"compression": None, "max_size": None, "proxy": None}
    if kind == "websocket" and blocking:
        link = stack.enter_context(websockets.sync.client.connect(f"ws://{address}", ping_interval=None, **plain))

        def send(request):
            link.send(request)
            return link.recv()
    elif kind == "websocket":
        link = await websockets.asyncio.client.connect(f"ws://{address}", ping_interval=None, **plain)
        await stack.enter_async_context(link)

        async def send(request):
            await link.send(request)
            return await link.recv()
    elif blocking:
        send = stack.enter_context(grpc.insecure_channel(address, CHANNEL)).unary_unary(INFER)
    else:
        send = (await stack.enter_async_context(grpc.aio.insecure_channel(address, CHANNEL))).unary_unary(INFER)

    async def ask(frames, saliency):
        return client.actions(await send(client.request(frames, saliency)), frames)

    return (
        (lambda frames, saliency: client.actions(send(client.request(frames, saliency)), frames)) if blocking else ask
    )


def stop(process):
    process.send_signal(signal.SIGINT)  # so that Triton removes its shared memory
    with suppress(subprocess.TimeoutExpired):
        process.wait(5)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


async def start(stack, kind, file, settings, arguments, spec, frame):
    """Start a server, and return its process, its address and the seconds until its first answer."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address, folder = f"127.0.0.1:{port}", stack.enter_context(TemporaryDirectory())
    if kind == "attnpolicy":
        command = [sys.executable, "-m", kind, "serve", file, "--listen", address, "--device", arguments.device]
    else:
        python = getattr(arguments, kind, None) or sys.executable
        command = [python, Path(__file__).with_name("serving_peers.py"), kind, str(port), folder]
    names = "PEER_THREADS", "PEER_COPIES", "PEER_MODEL", "PEER_DEVICE"
    environment = os.environ | dict(zip(names, map(str, (*settings, file, arguments.device)), strict=True))
    began, log = time.perf_counter(), Path(folder, "log")
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    stack.callback(stop, process)
    while process.poll() is None and time.perf_counter() < began + 60:
        with suppress(grpc.RpcError, OSError, attnpolicy.ServerError):
            async with AsyncExitStack() as trial:
                (await open_client(trial, kind, address, spec, 1, blocking=True))([frame], None)
                return process, address, time.perf_counter() - began
        time.sleep(0.02)
    sys.exit(f"{kind} did not start:\n{log.read_text()}")


async def measure(load, clients, frames, saliency, seconds):
    """Closed loops. Returns each round trip's seconds, and the actions a second."""
    times, count = [], MANY if load == "vector" else 1

    async def loop(ask, first, until):
        for at in itertools.count(first):
            if (began := time.perf_counter()) > until:
                return
            result = ask(frames[at % MANY : at % MANY + count], saliency)
            if load in ("clients", "shared"):
                await result
            times.append(time.perf_counter() - began)

    for span in (seconds / 5, seconds):  # the first warms up
        times, began = [], time.perf_counter()
        await asyncio.gather(*(loop(ask, first, began + span) for first, ask in enumerate(clients)))
    return times, count * len(times) / (time.perf_counter() - began)


def real_frames(policy):
    with open_worlds(choose(policy.spec), 1) as worlds:
        return [steps[0].frame for steps in itertools.islice(rollout(policy, worlds, [Game(0)]), 100, 100 + 2 * MANY)]


def usage(process):
    """CPU seconds, and resident MB."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), int(fields[21]) * os.sysconf(
        "SC_PAGESIZE"
    ) / 1e6


def print_table(title, cells, rows, scenes):
    """Our first row against the best of the peers' rows."""
    print(f"\n{title}\n\n| Frames | Server | 1 client, p50 / p99 ms | 32 clients, /s | 32 environments, /s |")
    print("| --- | --- | --- | --- | --- |")
    for scene in scenes:
        figures = {}
        for kind, form in rows:
            best = {
                load: max(
                    (runs for key, runs in cells.items() if key[:2] == (kind, form) and key[3:] == (scene, load)),
                    key=lambda runs: np.median([rate for _, rate in runs]),
                )
                for load in LOADS
            }
            p50, p99 = 1000 * np.percentile([t for times, _ in best["one"] for t in times], [50, 99])
            rates = [np.median([rate for _, rate in best[load]]) for load in ("clients", "vector")]
            figures[kind, form] = np.array([1 / p50, *rates])
            name = f"{scene[0]}{', map' if scene[1] else ''}" if len(figures) == 1 else ""
            print(f"| {name} | {kind}, {form} | {p50:.2f} / {p99:.2f} | {rates[0]:,.0f} | {rates[1]:,.0f} |")
        for label, kinds in (("best gRPC peer", ("triton", "mlserver", "grpcio")), ("websocket", ("websocket",))):
            if rivals := [figure for (kind, _), figure in figures.items() if kind in kinds]:
                ratios = figures[rows[0]] / np.max(rivals, axis=0)
                print(f"| | *first row over the {label}* | " + " | ".join(f"*{ratio:.2f}*" for ratio in ratios) + " |")


async def main(arguments):
    cv2.setNumThreads(1)
    for peer in ("triton", "mlserver"):
        if (python := getattr(arguments, peer)) and not shutil.which(python):
            print(f"Skipped {peer}: there is no interpreter {python}.\n")
            setattr(arguments, peer, None)
    if arguments.tuned and not Path(arguments.tuned).exists():
        export = ["attnpolicy", "export", arguments.policy, "--int8", "-o", arguments.tuned]
        subprocess.run([sys.executable, "-m", *export], stdout=sys.stderr, check=True)
    policy, files = attnpolicy.load(arguments.policy), {"fp32": find(arguments.policy).resolve()}
    files |= {"int8": Path(arguments.tuned).resolve()} if arguments.tuned else {}
    atari = real_frames(policy)
    frames = {"Atari": atari, "640x480": [cv2.resize(frame, (640, 480)) for frame in atari]}
    scenes = list(itertools.product(frames, (None, "attention")))[: arguments.scenes]
    threads = [(1, 1), (os.cpu_count(), 1)]
    variants = {"attnpolicy": threads[:1], "grpcio": threads, "websocket": threads}
    variants |= {"triton": [*threads, (1, 2)]} if arguments.triton else {}
    variants |= {"mlserver": threads} if arguments.mlserver else {}
    variants = {kind: settings for kind, settings in variants.items() if kind not in arguments.skip}
    cells, clients = defaultdict(list), {}
    async with AsyncExitStack() as stack:
        for kind, form in itertools.product(variants, files):
            for settings in variants[kind]:
                process, address, cold = await start(
                    stack, kind, files[form], settings, arguments, policy.spec, atari[0]
                )
                if (kind, form) == ("attnpolicy", "fp32"):
                    ours, first_answer = process, cold
                for load, (many, count) in LOADS.items():
                    clients[kind, form, settings, load] = [
                        await open_client(stack, kind, address, policy.spec, count, many == 1) for _ in range(many)
                    ]
                if kind == "attnpolicy":  # an extra load, which the peers' rows have nothing like
                    shared = await stack.enter_async_context(await attnpolicy.connect_async(address))
                    clients[kind, form, settings, "shared"] = [task_on(shared) for _ in range(MANY)]
        turns = list(itertools.product(clients, scenes))
        for _ in range(arguments.rounds):  # short turns in random order, so that the machine's moods touch all alike
            for key, scene in random.sample(turns, len(turns)):
                result = await measure(key[3], clients[key], frames[scene[0]], scene[1], arguments.seconds)
                cells[*key[:3], scene, key[3]].append(result)
        before = usage(ours)[0]
        await asyncio.sleep(5)
        after, resident = usage(ours)
    print(f"attnpolicy: first answer {first_answer:.2f} s after starting; {resident:.0f} MB resident after the loads;")
    print(f"{(after - before) / 5:.1%} of a core when idle, with {MANY + 3} connections open")
    peers = [kind for kind in variants if kind != "attnpolicy"]
    own = [("attnpolicy", form) for form in reversed(files)]
    print_table("Peers on the fp32 file", cells, own + [(kind, "fp32") for kind in peers], scenes)
    for key in (key for key in cells if key[:2] == own[0] and key[4] == "shared"):
        print(f"32 tasks that share one connection, {key[3]}: {np.median([rate for _, rate in cells[key]]):,.0f} /s")
    if arguments.tuned:
        print_table("All on the int8 file", cells, [(kind, "int8") for kind in variants], scenes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="pong", help="an agent of ours, with grey frames and attention")
    parser.add_argument("--tuned", help="its file from `attnpolicy export POLICY --int8`, made if it is missing")
    parser.add_argument("--triton", metavar="PYTHON", help="the interpreter of an environment with nvidia-pytriton")
    parser.add_argument("--mlserver", metavar="PYTHON", help="the interpreter of an environment with mlserver")
    parser.add_argument("--skip", nargs="*", default=[], help="peers to leave out")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scenes", type=int, default=4, help="how many of: Atari, with maps, 640x480, with maps")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.2)
    asyncio.run(main(parser.parse_args()))
