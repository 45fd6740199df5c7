"""One server under 32 and 320 clients, each with a connection of its own, in a closed loop (Linux)."""

import argparse
import asyncio
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from pathlib import Path

import numpy as np
from tables import header, row

import attnpolicy


async def measure(address, clients, frame, seconds):
    times = []

    async def loop(policy, until):
        with policy.episode() as episode:
            while (began := time.perf_counter()) < until:
                await episode.act(frame)
                times.append(1000 * (time.perf_counter() - began))

    async with AsyncExitStack() as stack:
        policies = [await stack.enter_async_context(await attnpolicy.connect_async(address)) for _ in range(clients)]
        for span in (seconds / 3, seconds):  # the first warms up
            times, began = [], time.perf_counter()
            await asyncio.gather(*(loop(policy, began + span) for policy in policies))
        return len(times) / (time.perf_counter() - began), *np.percentile(times, [50, 99])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policies", nargs="*", default=["pong", "doom-health"])
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    header("Agent", "Frames", "Clients", "Actions a second", "p50 / p99, ms", "Server's MB")
    for name in options.policies:
        command = [sys.executable, "-m", "attnpolicy", "serve", name, "--quiet", "--listen", "127.0.0.1:0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline().split()[-1]
                for clients, size in ((32, (210, 160)), (32, (1080, 1920)), (320, (210, 160)), (320, (1080, 1920))):
                    frame = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
                    rate, p50, p99 = asyncio.run(measure(address, clients, frame, options.seconds))
                    resident = int(Path(f"/proc/{server.pid}/status").read_text().partition("VmRSS:")[2].split()[0])
                    figures = f"{rate:,.0f}", f"{p50:.0f} / {p99:.0f}", f"{resident / 1000:.0f}"
                    row(f"`{name}`", f"{size[1]}x{size[0]}", str(clients), *figures)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
