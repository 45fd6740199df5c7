"""The `serve` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from attnpolicy.errors import InputError


def _security(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Security")


def _limit(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Limits, for each worker")


def serve(
    policies: Annotated[list[str], typer.Argument(metavar="POLICY", help="Shipped agents' names or policy files.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Port 0 picks a free one.")] = "127.0.0.1:50051",
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")] = None,
    health: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Answer probes here, without TLS.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that share the port (Linux).")] = 1,
    threads: Annotated[int, typer.Option(min=1, max=256, help="Cores that one batch may use.")] = 1,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    quiet: Annotated[bool, typer.Option("--quiet", help="Log only warnings and errors.")] = False,
    tls_cert: Annotated[Path | None, _security("The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, _security("Its private key.")] = None,
    client_ca: Annotated[Path | None, _security("Require client certificates that this authority signed.")] = None,
    token_file: Annotated[Path | None, _security("Require this bearer token. Or set ATTNPOLICY_TOKEN.")] = None,
    insecure: Annotated[bool, _security("Listen beyond loopback without TLS or authentication.", "--insecure")] = False,
    open_metrics: Annotated[bool, _security("Serve metrics beyond loopback, to anyone.", "--open-metrics")] = False,
    max_streams: Annotated[int, _limit("Streams open at once.")] = 1024,
    max_episodes: Annotated[int, _limit("Episodes and sequences held at once.")] = 16_384,
    max_message_mb: Annotated[int, _limit("MiB in a request.")] = 64,
    idle_seconds: Annotated[float, _limit("Silence that ends a stream or a sequence.")] = 600,
    drain_seconds: Annotated[float, _limit("How long busy streams go on after SIGTERM.")] = 5,
) -> None:
    """Serve actions and saliency maps over gRPC. A policy file that changes is reloaded."""
    from attnpolicy.agents import find

    from .config import Config, Limits, Security
    from .metrics import Metrics, publish
    from .refusals import log
    from .security import Guard, resolve

    names = [find(policy).stem for policy in policies]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two policies would both be served as {twice[0]!r}. Rename one of the files.")
    limits = Limits().changed(
        streams=max_streams,
        episodes=max_episodes,
        message_mb=max_message_mb,
        idle_seconds=idle_seconds,
        drain_seconds=drain_seconds,
    )
    security = Security(certificate=tls_cert, key=tls_key, client_ca=client_ca, token_file=token_file)
    guard = Guard(security)
    host, port = resolve(listen, None if insecure else guard.exposure)
    exposed = None if open_metrics else "and metrics have no TLS or authentication. To allow that, pass --open-metrics."
    scraped = resolve(metrics, exposed) if metrics else None
    probed = resolve(health, None) if health else None
    if probed and probed[1] in (0, port):
        raise InputError("--health needs a fixed port of its own, such as 50052.")
    config = Config(
        policies=tuple(policies),
        host=host,
        port=port,
        health=probed and f"{probed[0]}:{probed[1]}",
        workers=workers,
        threads=threads,
        device=device,
        quiet=quiet,
        limits=limits,
        security=security,
    )
    config.start_logging()

    def ready(port: int) -> None:
        if scraped:
            log.info("Metrics are at %s", publish(collect, *scraped))
        print(f"Serving {', '.join(names)} at grpc{'s' if guard.credentials else ''}://{host}:{port}", flush=True)

    if workers > 1:
        from .workers import Pool

        pool = Pool(config)
        collect: Any = pool.collect
        pool.run(ready)
    else:
        from .server import run

        own = Metrics()
        collect = own.registry.collect
        run(config, guard, own, ready)
