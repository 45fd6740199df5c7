"""The `serve` command."""

import os
from typing import Annotated

import typer


def serve(
    policies: Annotated[list[str], typer.Argument(metavar="POLICY...", help="Shipped agents' names or policy files.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 picks a free one.")] = "127.0.0.1:50051",
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow an address beyond loopback, unencrypted and open to all.")
    ] = False,
    threads: Annotated[int, typer.Option(min=1, max=256, help="Cores that one batch may use.")] = 1,
) -> None:
    """Serve actions and saliency maps over gRPC."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its own log repeats our errors, less clearly
    import asyncio

    import cv2

    from .server import resolve, serve_until_signal
    from .service import Limits, PolicyService, load_models

    cv2.setNumThreads(1)
    host, port = resolve(listen, insecure)
    models = load_models(policies, threads)

    def ready(address: str) -> None:
        print(f"Serving {', '.join(models)} at grpc://{address}", flush=True)

    asyncio.run(serve_until_signal(PolicyService(models, Limits()), host, port, ready))
