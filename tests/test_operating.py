"""The `serve` command, as an operator meets it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import cv2
import grpc
import numpy as np
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from serving_toys import Code, Echo, eventually, refusal, rgb, stream, watched, write_counter
from toys import flat, noise, serving

import attnpolicy
from attnpolicy import InputError
from attnpolicy.pictures import write_video
from attnpolicy.serving.config import Security
from attnpolicy.serving.security import Guard, resolve

ROOT = Path(__file__).parents[1]
TOKEN = "s3cret-of-the-fleet"
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and a shared port")


@pytest.fixture(scope="session")
def serve(start):
    return lambda *arguments: watched(start("serve", *arguments, "--listen", "127.0.0.1:0"))


def scrape(server):
    return build_opener(ProxyHandler({})).open(server.said("Metrics are at").split()[-1]).read().decode()


def children(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def alive(pid):
    try:
        return ") Z" not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


@pytest.fixture(scope="module")
def pong(serve):
    with serve("pong") as server:
        yield server


def test_the_command_serves_rests_and_keeps_its_port(pong, cli):
    assert pong.said("Serving") == f"Serving pong at grpc://{pong.address}\n"
    assert "in use" in cli("serve", "pong", "--listen", pong.address, status=2)
    assert "both be served as 'pong'" in cli("serve", "pong", "pong", "--listen", "127.0.0.1:0", status=2)
    local = attnpolicy.load("pong").episode()
    with attnpolicy.connect(f"{pong.address}/pong") as policy, policy.episode() as remote:
        ours, theirs = (episode.act(noise(0), saliency="attention") for episode in (local, remote))
        assert np.array_equal(ours.values, theirs.values) and np.array_equal(ours.saliency, theirs.saliency)
        assert ours.version == theirs.version and policy.provider == "CPUExecutionProvider"
        if sys.platform == "linux":  # a spinning thread would take all of the 200 ticks that pass

            def ticks():
                return sum(map(int, Path(f"/proc/{pong.pid}/stat").read_text().split()[13:15]))

            before = ticks()
            for _ in range(20):
                remote.act(noise(0))
                time.sleep(0.1)
            assert ticks() - before < 50


def test_reflection_describes_every_service(pong):
    with grpc.insecure_channel(pong.address) as channel:
        server = ProtoReflectionDescriptorDatabase(channel)
        services = server.get_services()
        files = [server.FindFileContainingSymbol(name) for name in services]
    assert {"attnpolicy.v1.PolicyService", "inference.GRPCInferenceService", "grpc.health.v1.Health"} < set(services)
    assert [method.name for method in files[0].service[0].method] == ["Describe", "Play"]


def test_the_gymnasium_example_wins_a_game_over_grpc(pong):
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "gymnasium_loop.py", pong.address], text=True)
    assert re.fullmatch(r"Score: \+[1-9]\d?\n", output)


def test_the_camera_example_accounts_for_every_frame(pong, tmp_path):
    write_video(tmp_path / "clip.webm", (noise(seed, 48, 64) for seed in range(30)), 30)
    command = [sys.executable, ROOT / "examples" / "camera_loop.py", pong.address, tmp_path / "clip.webm"]
    output = subprocess.check_output(command, text=True)
    assert sorted(map(int, re.findall(r"^Frame (\d+)", output, re.M))) == list(range(30))
    assert re.search(r"^Frame \d+: [A-Z]+$", output, re.M)


@pytest.mark.skipif(not (ROOT / "examples/node/node_modules").exists(), reason="needs `npm install` in examples/node")
def test_the_node_example_gets_the_local_policys_actions(pong, tmp_path):
    files = [tmp_path / f"{seed}.png" for seed in range(6)]
    local = attnpolicy.load("pong")
    episode, expected = local.episode(), []
    for seed, file in enumerate(files):
        cv2.imwrite(str(file), noise(seed)[..., ::-1])
        expected.append(local.spec.actions[episode.act(noise(seed)).action])
    command = [shutil.which("node"), ROOT / "examples" / "node" / "client.js", pong.address, *files]
    assert re.findall(r": ([A-Z]+), looking", subprocess.check_output(command, text=True)) == expected


def test_a_changed_file_is_swapped_in_and_a_broken_one_is_not(serve, tmp_path):
    file = write_counter(tmp_path / "n.onnx")
    with serve(file, "--metrics", "127.0.0.1:0") as server, attnpolicy.connect(server.address) as policy:
        running = policy.episode()
        running.act(flat(0))
        file.write_bytes(file.read_bytes()[:100])
        assert "is the file complete?" in server.said("stays at version")
        assert policy.episode().act(flat(0)).values[0] == 1
        write_counter(file, step=100)
        eventually(lambda: policy.episode().act(flat(0)).values[0] == 100)
        assert running.act(flat(0)).values[0] == 2 and policy.version == attnpolicy.load(file).version
        metrics = scrape(server)
    assert f'model="n",provider="CPUExecutionProvider",version="{policy.version}"}} 1' in metrics
    assert metrics.count("attnpolicy_model_info{") == 1 and "attnpolicy_refusals_total{" not in metrics
    assert all(f'reloads_total{{model="n",result="{result}"}} 1' in metrics for result in ("loaded", "refused"))


def test_sigterm_lets_busy_streams_go_on_for_the_set_time_and_ends_quiet_ones(serve, cue_file):
    with serve(cue_file, "--drain-seconds", "4") as server, stream(server.address) as busy:
        with stream(server.address) as quiet:
            busy(rgb(flat(1)))
            quiet(rgb(flat(1)))
            server.terminate()
            server.said("Draining 2 streams")
            answered = 0
            with pytest.raises(grpc.RpcError) as caught:
                while busy(rgb(flat(1))):
                    answered += 1
                    time.sleep(0.05)
            assert refusal(quiet, rgb(flat(1))) == (Code.UNAVAILABLE, "The server is stopping. Resume on another.")
        assert answered > 3 and caught.value.code() == Code.UNAVAILABLE and server.wait(30) == 0


@linux
def test_workers_share_a_port_are_replaced_and_leave_nothing_behind(serve, cli, tmp_path):
    with serve(write_counter(tmp_path / "n.onnx"), "--workers", "2", "--metrics", "127.0.0.1:0") as server:
        assert "in use" in cli("serve", "pong", "--workers", "2", "--listen", server.address, status=2)
        policies = [attnpolicy.connect(server.address) for _ in range(24)]
        episodes = [policy.episode() for policy in policies]
        assert [episode.act(flat(0)).values[0] for episode in episodes] == [1] * 24
        steps = re.findall(r'steps_total{model="n",outcome="fresh",worker="\d"} (\d+)', scrape(server))
        assert len(steps) == 2 and sum(map(int, steps)) == 24 and "0" not in steps
        victim = children(server)[0]
        os.kill(victim, signal.SIGKILL)
        assert [episode.act(flat(0)).values[0] for episode in episodes] == [2] * 24
        eventually(lambda: scrape(server).count("attnpolicy_streams{") == 2 and victim not in children(server))
        workers = children(server)
        server.terminate()
        assert server.wait(30) == 0 and len(workers) == 2 and not any(map(alive, workers))


@linux
def test_workers_end_with_a_killed_parent_and_a_bad_file_is_reported_once(serve, cli, cue_file):
    with serve(cue_file, "--workers", "2") as server:
        workers = children(server)
    eventually(lambda: not any(map(alive, workers)))
    cue_file.write_text("broken")
    assert cli("serve", cue_file, "--workers", "2", "--listen", "127.0.0.1:0", status=2).count("not a policy file") == 1


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, authority, stranger = tmp_path_factory.mktemp("keys"), trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, issuer in (("server", authority), ("client", authority), ("stranger", stranger)):
        leaf = issuer.issue_cert("127.0.0.1")
        leaf.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        leaf.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "token").write_bytes(f"\ufeff{TOKEN}\r\n".encode())  # as Notepad saves it
    return folder


def test_tls_client_certificates_and_the_token(serve, cli, keys, cue_file, monkeypatch):
    files = {"tls-cert": "server.pem", "tls-key": "server.key", "client-ca": "ca.pem", "token-file": "token"}
    good = {"ca": keys / "ca.pem", "cert": keys / "client.pem", "key": keys / "client.key", "token": TOKEN}
    with serve(cue_file, *(f"--{option}={keys / name}" for option, name in files.items())) as server:
        assert "grpcs://" in server.said("Serving")
        with attnpolicy.connect(server.address, **good) as policy:
            assert policy.episode().act(flat(1)).action == 0
        for change, error, cause in [
            ({"token": None}, attnpolicy.AuthError, "token is missing or wrong"),
            ({"token": TOKEN + "-not"}, attnpolicy.AuthError, "token is missing or wrong"),
            ({"token": keys / "token"}, InputError, "the token's text"),
            ({"cert": None, "key": None}, attnpolicy.UnavailableError, "client certificate"),
            ({"cert": keys / "stranger.pem", "key": keys / "stranger.key"}, attnpolicy.UnavailableError, "client cert"),
            ({"ca": None}, attnpolicy.UnavailableError, "ATTNPOLICY_TLS_CA"),
            ({"ca": None, "cert": None, "key": None}, attnpolicy.UnavailableError, "write grpcs://"),
        ]:
            with pytest.raises(error, match=cause) as caught:
                attnpolicy.connect(server.address, **good | change)
            assert TOKEN not in str(caught.value)
        for name in ("ca", "cert", "key"):
            monkeypatch.setenv(f"ATTNPOLICY_TLS_{name.upper()}", str(good[name]))
        monkeypatch.setenv("ATTNPOLICY_TOKEN_FILE", str(keys / "token"))
        assert "cue" in cli("inspect", f"grpcs://{server.address}")
    assert "UNAUTHENTICATED" in "".join(server.lines) and TOKEN not in "".join(server.lines)


def test_a_token_guards_every_call_but_the_probes(keys):
    guarded = serving({"echo": Echo()}, security=Security(token_file=keys / "token"))
    with guarded as address, stream(address) as ask, grpc.insecure_channel(address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        reflect = ProtoReflectionDescriptorDatabase(channel).get_services
        assert {refusal(ask, rgb(flat(1)))[0], refusal(infer, b"")[0], refusal(reflect)[0]} == {Code.UNAUTHENTICATED}
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30).status == 1


def test_beyond_loopback_needs_both_tls_and_authentication(keys):
    tls, token = {"certificate": keys / "server.pem", "key": keys / "server.key"}, {"token_file": keys / "token"}
    assert resolve("localhost:5", Guard(Security()).exposure) == ("127.0.0.1", 5)
    for settings in ({}, tls, token):
        with pytest.raises(InputError, match="--insecure"):
            resolve("0.0.0.0:5", Guard(Security(**settings)).exposure)
    for settings in (tls | token, tls | {"client_ca": keys / "ca.pem"}):
        assert resolve("0.0.0.0:5", Guard(Security(**settings)).exposure) == ("0.0.0.0", 5)  # resolving binds nothing


def test_a_client_never_sends_a_token_in_the_clear_beyond_loopback():
    from attnpolicy.client.replicas import Replicas

    with pytest.raises(InputError, match="unencrypted"):
        Replicas("robot.invalid:5", token=TOKEN)  # this connects to nothing


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"certificate": "server.pem"}, "both files"),
        ({"certificate": "server.pem", "key": "client.key"}, "its private key"),
        ({"client_ca": "ca.pem"}, "need TLS"),
        ({"certificate": "server.pem", "key": "server.key", "client_ca": "token"}, "no PEM certificate"),
        ({"token_file": "server.key"}, "one word"),
    ],
)
def test_wrong_secrets_are_named_and_not_shown(keys, settings, cause):
    with pytest.raises(InputError, match=cause) as caught:
        Guard(Security(**{name: keys / file for name, file in settings.items()}))
    assert "BEGIN" not in str(caught.value)


@linux
def test_a_short_soak():
    options = ["--steps", "3000", "--clients", "16", "--rounds", "2", "--length", "20"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks" / "soak.py", *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert " 0 wrong" in done.stdout and "2 reloads" in done.stdout and "1 restarts" in done.stdout
