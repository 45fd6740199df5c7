"""Many clients against a real server, through reloads, a restart, killed clients and bad frames (Linux).

Every action must equal the local policy's, none may be lost or cross episodes, and the server's memory must stay flat.
"""

import argparse
import asyncio
import itertools
import random
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import numpy as np
import onnx

import attnpolicy
from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.agents import find
from attnpolicy.envs import choose, open_worlds
from attnpolicy.files import write_bytes
from attnpolicy.rollout import Game, rollout
from attnpolicy.wire import SERVICE

SCRIPTS = 32  # different runs of frames, so that a frame in the wrong episode changes its values
MOST_GROWTH = 15  # MB, from a server's first reload on
VICTIM = """
import sys, numpy, attnpolicy
policy = attnpolicy.connect(sys.argv[1], timeout=600)
episodes = [policy.episode() for _ in range(20)]
for step in range(10**9):
    policy.act(episodes, numpy.zeros((20, 64, 64, 3), numpy.uint8), saliency="attention")
    step or print(flush=True)
"""
BAD = [
    b"\xff\xff\xff",
    pb.PlayRequest(steps=[{"frame": {"encoding": "ENCODING_RGB", "height": 9, "width": 9}}]).SerializeToString(),
    pb.PlayRequest(steps=[{"frame": {"encoding": "ENCODING_JPEG", "data": b"\xff\xd8\xff"}}]).SerializeToString(),
]


def other_weights(data):
    model = onnx.load_from_string(data)
    largest = max(model.graph.initializer, key=lambda weight: len(weight.raw_data))
    largest.raw_data = np.roll(onnx.numpy_helper.to_array(largest), 1, axis=0).tobytes()
    return model.SerializeToString()


class Soak:
    def __init__(self, folder, steps, length):
        self.file, self.steps, self.length = folder / "soak.onnx", steps, length
        self.counts, self.playing, self.memory, self.done = Counter(), {}, [], False
        self.log = (folder / "server.log").open("w+")
        pong = attnpolicy.load("pong")
        with open_worlds(choose(pong.spec), 1) as worlds:
            played = itertools.islice(rollout(pong, worlds, [Game(0)]), 50, 50 + 7 * SCRIPTS + length)
            self.frames = [steps[0].frame for steps in played]
        self.files, self.expected = [find("pong").read_bytes(), other_weights(find("pong").read_bytes())], {}
        for data in self.files:
            self.file.write_bytes(data)
            local = attnpolicy.load(self.file)
            episodes = [local.episode() for _ in range(SCRIPTS)]
            self.expected[local.version] = [
                local.act(episodes, self.frames[at : at + 7 * SCRIPTS : 7]) for at in range(length)
            ]
        self.newest, self.address = local.version, "127.0.0.1:0"
        self.start()

    def start(self):
        command = [sys.executable, "-m", "attnpolicy", "serve", self.file, "--listen", self.address]
        self.server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self.log, text=True)
        self.address = self.server.stdout.readline().split("//")[1].strip()
        self.memory.append([])

    async def client(self, number):
        rng = random.Random(number)
        async with await attnpolicy.connect_async(self.address, timeout=600) as policy:
            while not self.done:
                script, version = rng.randrange(SCRIPTS), None
                with policy.episode() as episode:
                    for at in range(rng.randint(1, self.length)):
                        if rng.random() < 0.001:
                            self.counts["bad frames"] += await refused(episode.act(self.frames[0][..., 0]))
                        got = await episode.act(self.frames[7 * script + at], saliency=rng.choice([None, "attention"]))
                        version = self.playing[number] = version or got.version
                        want = self.expected[version][at][script]
                        same = got.action == want.action and np.allclose(got.values, want.values, atol=1e-4)
                        self.counts["steps"] += 1
                        self.counts["wrong"] += not (same and (got.frame_id, got.version) == (at, version))
                self.counts["episodes"] += 1

    async def mischief(self):
        victim = await asyncio.create_subprocess_exec(
            sys.executable, "-c", VICTIM, self.address, stdout=subprocess.PIPE
        )
        await victim.stdout.readline()
        victim.kill()
        await victim.wait()
        self.counts["killed clients"] += 1
        async with grpc.aio.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            for request in BAD:
                call = channel.stream_stream(f"/{SERVICE}/Play")(iter([request]))
                assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
                self.counts["bad frames"] += 1

    async def reload(self):
        self.files.reverse()
        write_bytes(self.file, self.files[-1])
        self.newest = next(version for version in self.expected if version != self.newest)
        await until(lambda: set(self.playing.values()) == {self.newest})
        self.counts["reloads"] += 1

    async def chaos(self, rounds):
        for number in range(1, rounds + 1):
            await until(lambda number=number: self.counts["steps"] >= self.steps * number / (rounds + 1))
            await self.mischief()
            await self.reload()
            self.sample_memory()
            if number == rounds // 2:
                self.server.kill()
                self.server.wait()
                await asyncio.to_thread(self.start)
                self.counts["restarts"] += 1
        await until(lambda: self.counts["steps"] >= self.steps)
        self.sample_memory()
        self.done = True

    def sample_memory(self):
        status = Path(f"/proc/{self.server.pid}/status").read_text()
        self.memory[-1].append(round(int(status.partition("VmRSS:")[2].split()[0]) / 1000))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.05)


async def refused(call):
    try:
        await call
    except attnpolicy.InputError:
        return True
    sys.exit("A bad frame got an action")


async def main(arguments):
    began = time.monotonic()
    with TemporaryDirectory() as folder:
        soak = Soak(Path(folder), arguments.steps, arguments.length)
        try:  # a lost step would raise in its client
            await asyncio.gather(soak.chaos(arguments.rounds), *map(soak.client, range(arguments.clients)))
        finally:
            soak.server.terminate()
            soak.server.wait()
        log = Path(soak.log.name).read_text()
    print(", ".join(f"{count:,} {name}" for name, count in soak.counts.items()), f"in {time.monotonic() - began:.0f} s")
    print("Resident MB after each round:", " and, after the restart, ".join(map(str, soak.memory)))
    if soak.counts["wrong"] or "Traceback" in log or any(max(life) - life[0] > MOST_GROWTH for life in soak.memory):
        sys.exit(f"Failed. The server's log:\n{log}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=20, help="each kills a client, sends bad frames and reloads")
    parser.add_argument("--length", type=int, default=200, help="steps in the longest episode")
    asyncio.run(main(parser.parse_args()))
