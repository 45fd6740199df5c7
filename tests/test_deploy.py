"""The commands and the nginx configuration in deploy/, run as they are but on loopback."""

import json
import re
import shutil
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from threading import Event

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import trustme
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from recurrent_toys import assert_follows, script, write_recall
from serving_toys import eventually, tensors, watched
from toys import flat, write_cue_policy

import attnpolicy

DEPLOY = Path(__file__).parents[1] / "deploy"
NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
TOKEN = "s3cret-of-the-fleet"
Health = health_pb2.HealthCheckResponse

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the images are Linux")


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    for name, pem in (
        ("ca", authority.cert_pem),
        ("tls.crt", leaf.cert_chain_pems[0]),
        ("tls.key", leaf.private_key_pem),
    ):
        pem.write_to_path(folder / name)
    (folder / "token").write_text(TOKEN)
    return folder


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def moved(text, secrets, addresses):
    """A shipped text with this test's secrets and addresses. It may name no other address."""
    for old, new in {"/run/secrets": str(secrets), **addresses}.items():
        text = text.replace(old, new)
    assert not re.search(r"0\.0\.0\.0|(?<![\d:])5005\d\b", text), text
    return text


def image_command(name):
    text = (DEPLOY / name).read_text().replace("\\\n", "")
    assert re.findall(r"^USER (.*)", text, re.M)[-1] == "10001:10001"
    return json.loads(re.search(r"^CMD (.*)", text, re.M)[1])


def health(address):
    with grpc.insecure_channel(address) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status


def test_the_cpu_images_command_serves_with_tls_and_a_token(start, secrets):
    words = [moved(word, secrets, {"0.0.0.0:50051": "127.0.0.1:0"}) for word in image_command("Dockerfile")]
    with watched(start(*words)) as server:
        with attnpolicy.connect(server.address, ca=secrets / "ca", token=TOKEN) as policy:
            assert policy.name == "pong"
        with pytest.raises(attnpolicy.AuthError):
            attnpolicy.connect(server.address, ca=secrets / "ca")


def test_the_cuda_images_command_differs_only_in_its_device():
    cpu = image_command("Dockerfile")
    assert image_command("cuda.Dockerfile") == [*cpu[:2], "--device", "cuda", *cpu[2:]]


def test_the_pods_probes_get_health_and_nothing_else_and_see_it_drain(start, secrets):
    deployment = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    [port] = {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")}
    addresses = {"0.0.0.0:50051": "127.0.0.1:0", f"0.0.0.0:{port}": (probed := free_address())}
    with watched(start(*(moved(word, secrets, addresses) for word in container["args"]))) as server:
        assert health(probed) == Health.SERVING
        with pytest.raises(attnpolicy.ServerError, match="UNIMPLEMENTED"):
            attnpolicy.connect(probed, token=TOKEN)
        with attnpolicy.connect(server.address, ca=secrets / "ca", token=TOKEN) as policy:
            episode = policy.episode()
            episode.act(flat(0))
            server.terminate()
            eventually(lambda: episode.act(flat(0)) and health(probed) == Health.NOT_SERVING)
        assert server.wait(30) == 0


def test_a_health_port_that_cannot_be_had_is_named(cli, cue_file):
    command = "serve", cue_file, "--listen", "127.0.0.1:0", "--health"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "with --health" in cli(*command, f"127.0.0.1:{taken.getsockname()[1]}", status=2)
    assert "fixed port" in cli(*command, "127.0.0.1:0", status=2)


class Fleet:
    """The Compose file's replicas behind its proxy, serving `cue` and `recall` in place of `pong`."""

    def __init__(self, start, secrets, folder, stack):
        self._start, self._secrets, self._stack = start, secrets, stack
        self._services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
        self.files = {"cue": write_cue_policy(folder / "cue.onnx"), "recall": write_recall(folder / "recall.onnx")}
        self.replicas = {}
        for name in self._services["proxy"]["depends_on"]:
            self.start(name)
        self.address = free_address()
        addresses = {f"{name}:50051": replica.address for name, replica in self.replicas.items()}
        text = (DEPLOY / "nginx.conf").read_text().replace("/tmp/", f"{folder}/")
        (folder / "nginx.conf").write_text(moved(text, secrets, addresses | {"listen 50051": f"listen {self.address}"}))
        stack.enter_context(_nginx(folder / "nginx.conf"))

    def start(self, name):
        address = self.replicas[name].address if name in self.replicas else "127.0.0.1:0"
        serve, _, *options = (
            moved(word, self._secrets, {"0.0.0.0:50051": address}) for word in self._services[name]["command"]
        )
        self.replicas[name] = self._stack.enter_context(watched(self._start(serve, *self.files.values(), *options)))

    def connect(self, model, token=TOKEN):
        return attnpolicy.connect(self.address, model=model, ca=self._secrets / "ca", token=token, timeout=60)


@contextmanager
def _nginx(config):
    with subprocess.Popen([NGINX, "-e", "stderr", "-c", config, "-g", "daemon off;"]) as proxy:
        try:
            eventually(lambda: proxy.poll() is not None or config.with_name("nginx.pid").exists())
            assert proxy.poll() is None
            yield
        finally:
            proxy.terminate()


@pytest.fixture(scope="module")
def fleet(start, secrets, tmp_path_factory):
    if NGINX is None:
        pytest.skip("needs nginx")
    with ExitStack() as stack:
        yield Fleet(start, secrets, tmp_path_factory.mktemp("fleet"), stack)


def test_every_episode_goes_on_with_the_same_actions_as_each_replica_is_killed_under_load(fleet):
    """Each client keeps the same episodes throughout, so each is cut off by at least one of the two kills."""
    steps, stop, clients = Counter(), Event(), 6

    def client(number):
        name, scripts = ("cue", "recall")[number % 2], [script(3 * number + at, 11) for at in range(3)]
        with fleet.connect(name) as served:
            local = attnpolicy.load(fleet.files[name])
            sides = [(policy, [policy.episode() for _ in scripts]) for policy in (served, local)]
            for at in count():
                frames, rewards = zip(*(own[at % 11] for own in scripts), strict=True)
                got, wanted = (policy.act(episodes, frames, reward=rewards) for policy, episodes in sides)
                assert [(d.action, d.frame_id) for d in got] == [(d.action, at) for d in wanted]
                np.testing.assert_allclose([d.values for d in got], [d.values for d in wanted], atol=1e-4)
                steps[number] += 1
                if stop.wait(0.005):
                    return

    def all_play_on():
        before = steps.copy()
        eventually(lambda: all(steps[at] > before[at] + 20 or run.done() for at, run in enumerate(running)))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            for name, replica in list(fleet.replicas.items()):
                all_play_on()
                replica.kill()
                replica.wait()
                all_play_on()
                fleet.start(name)
        finally:
            stop.set()
        for run in running:
            run.result()


def test_refusals_come_through_the_proxy(fleet):
    with pytest.raises(attnpolicy.AuthError):
        fleet.connect("cue", token="wrong")
    with fleet.connect("cue") as policy, policy.episode() as episode:
        episode.version = "0123456789abcdef"
        with pytest.raises(attnpolicy.ResumeError):
            episode.act(flat(0))


def test_a_sequence_stays_on_one_replica_and_may_have_large_frames(fleet, secrets):
    steps = [(frame.repeat(20, 0).repeat(20, 1), reward) for frame, reward in script(0)]  # 2 MB each
    options = {"sequence_id": 1, "headers": {"authorization": f"Bearer {TOKEN}"}}
    with triton.InferenceServerClient(fleet.address, ssl=True, root_certificates=secrets / "ca") as client:
        answers = [
            client.infer("recall", tensors(frame=f[None], reward=np.float32([r])), sequence_start=not at, **options)
            for at, (f, r) in enumerate(steps)
        ]
    assert_follows([answer.as_numpy("values")[0] for answer in answers], steps)
