"""A stateless network on someone else's server, reached over the Open Inference Protocol."""

import hashlib
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

import grpc
import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from attnpolicy.client.replicas import TYPES, bearer, open_channel, split_url, tls_credentials
from attnpolicy.client.session import DESCRIBE
from attnpolicy.errors import InputError, ServerError
from attnpolicy.frames import Floats, Pixels
from attnpolicy.importing import feeding
from attnpolicy.importing.feeding import FREE, Port
from attnpolicy.importing.hints import Hints
from attnpolicy.inference_messages import DATATYPES, SERVICE, oip
from attnpolicy.local import LocalPolicy
from attnpolicy.model import Carried, Outputs
from attnpolicy.spec import PolicySpec
from attnpolicy.wire import TOKEN_VARIABLE, read_token, split_address

TIMEOUT = 30.0  # seconds for each call
BATCH = 8  # rows in one request, where the model takes batches
NAMES = {np.dtype(dtype): name for name, (dtype, _) in DATATYPES.items()}


class AddressHints(Hints):
    """The options after the `?` of a server's address."""

    SPELLING = "{dashed}={value} after a ? in the address"

    datatype: Literal["UINT8", "FP16", "FP32", "FP64"] | None = None
    version: str = ""
    token_file: Path | None = None


class Server:
    """A connection that carries no token unless it is given one: ATTNPOLICY_TOKEN is for attnpolicy's servers."""

    def __init__(self, address: str, secure: bool, token_file: Path | None = None) -> None:
        split_address(address)
        token = read_token(token_file.expanduser()) if token_file else None
        self.address, self._metadata = address, bearer(token, secure, [address])
        self._channel = open_channel(grpc, address, tls_credentials(None, None, None) if secure else None)

    def call(self, method: str, requests: list[bytes]) -> list[bytes]:
        """Send the requests side by side, and wait for all the answers."""
        stub: Any = self._channel.unary_unary(method)
        calls = [stub.future(request, TIMEOUT, self._metadata) for request in requests]
        try:
            return [call.result() for call in calls]
        except grpc.RpcError as error:
            code = error.code().name
            fix = {
                "UNAVAILABLE": " Is it running, and is that its gRPC port? For TLS, write grpcs://.",
                "UNAUTHENTICATED": f" To send a bearer token, pass {AddressHints.spell('token_file', 'PATH')}.",
            }.get(code, "")
            message = f"Server {self.address}, {code}: {(error.details() or '')[:500].rstrip('.')}.{fix}"
            raise TYPES.get(code, ServerError)(code, message) from None
        finally:
            for call in calls:
                call.cancel()

    def ask(self, name: str, *requests: Any) -> list[Any]:
        """Make one of the protocol's calls."""
        answers = self.call(f"/{SERVICE.full_name}/{name}", [request.SerializeToString() for request in requests])
        try:
            return [getattr(oip, f"{name}Response").FromString(answer) for answer in answers]
        except DecodeError:
            raise ServerError("INTERNAL", f"Server {self.address} gave a damaged answer to {name}.") from None

    def close(self) -> None:
        self._channel.close()


def is_foreign(url: str) -> bool:
    """Whether `grpc[s]://HOST:PORT/MODEL` is not an attnpolicy server. It is asked without a token."""
    if "?" in url:
        return True
    for part in url.split(","):
        with closing(Server(_split(part)[0], "grpcs://" in url)) as server:
            try:
                server.call(DESCRIBE, [b""])
            except ServerError as error:
                if error.code in ("UNAVAILABLE", "DEADLINE_EXCEEDED"):
                    continue
                if error.code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
                    return TOKEN_VARIABLE not in str(error)  # ours asks for it by name
                return error.code == "UNIMPLEMENTED"
            return False
    return False


def _split(url: str) -> tuple[str, str, str]:
    """The address, the model and the options."""
    place, _, query = url.partition("?")
    address, model = split_url(place)
    return address, unquote(model).strip("/"), query


class ServedNetwork:
    """A `Model` whose network is on the server. Frames are prepared and stacked here."""

    def __init__(self, server: Server, name: str, hints: AddressHints) -> None:
        self._server, self._name, self._pinned = server, name, hints.version
        ports = self._ports(hints)
        image = feeding.image_port(ports, hints)
        self._feed = feeding.find_feed(image, hints)
        others = [port for port in ports if port.name != image.name]
        self._constants = feeding.constants(others, hints)
        if hints.state or (hints.input is None and len(others) > len(self._constants)):
            raise InputError(
                f"{name} takes {', '.join(map(str, ports))}, and a served model must be stateless. "
                f"Import its ONNX file, or hold each other input at one value with {hints.spell('constant', 'NAME=0')}."
            )
        stacks = feeding.varied_stacks(self._feed.frames)
        self._wanted = [hints.values] if hints.values else []
        [first] = server.ask("ModelInfer", self._request(stacks[:1]))
        self._pinned = first.model_version  # asked for from now on, so that a reload does not mix two versions' games
        self._wanted = [feeding.pick("output", [tensor.name for tensor in first.outputs], "values", hints)]
        output = self._output(first)
        self._picks = output.dtype.kind in "iu" and output.size == 1  # it gives the action, and no values
        actions, env = hints.setting(None if self._picks else feeding.count_values(self._wanted[0], output))
        if not actions:
            raise InputError(
                f"{name} gives an action, but not how many there are. Pass --env, or {hints.spell('actions', 6)}."
            )
        self.spec = PolicySpec(frames=self._feed.frames, actions=actions, env=env)
        self._rows = 1
        alone = self.run(stacks).values
        self.version = hashlib.sha256(alone.tobytes()).hexdigest()[:16]  # a server's own may stay as the model changes
        self._try(stacks, alone, feeding.HALF_TOLERANCE if output.dtype == np.float16 else feeding.TOLERANCE)

    def _ports(self, hints: AddressHints) -> list[Port]:
        [about] = self._server.ask("ModelMetadata", oip.ModelMetadataRequest(name=self._name, version=self._pinned))
        described = [(tensor.name, tensor.datatype, tuple(tensor.shape)) for tensor in about.inputs]
        if not described and not (hints.input and hints.datatype and hints.input_shape):
            raise InputError(
                f"The server does not describe the inputs of {self._name}. Say what it takes after the address, as in "
                "?input=obs&datatype=FP32&input-shape=1,4,84,84&pixel-range=1"
            )
        ports = []
        for name, datatype, shape in described or [(str(hints.input), hints.datatype, ())]:
            if datatype not in DATATYPES:
                raise InputError(f"The input {name!r} of {self._name} is {datatype}, and not {', '.join(DATATYPES)}.")
            ports.append(Port(name, np.dtype(DATATYPES[datatype][0]), shape))
        return ports

    def _try(self, stacks: Pixels, alone: Floats, tolerance: float) -> None:
        """Make sure that the model keeps no state, and find out whether it takes batches."""
        if not feeding.agree(alone, self.run(stacks[::-1]).values[::-1], tolerance):
            raise InputError(
                f"{self._name} gives different answers to the same frames, so it is random or keeps state. "
                "Serve it in evaluation mode, with its Q-values or logits as an output."
            )
        if self._feed.port.shape[0] == FREE and not self._constants:
            self._rows = BATCH
            with suppress(ServerError, InputError):  # the metadata does not show a server's largest batch
                if feeding.agree(alone, self.run(stacks).values, tolerance):
                    return
            self._rows = 1

    def _request(self, observations: Pixels) -> Any:
        request = oip.ModelInferRequest(model_name=self._name, model_version=self._pinned)
        for name, array in ({self._feed.port.name: self._feed.pixels(observations)} | self._constants).items():
            request.inputs.add(name=name, datatype=NAMES[array.dtype], shape=array.shape)
            request.raw_input_contents.append(array.tobytes())
        for name in self._wanted:
            request.outputs.add(name=name)
        return request

    def _output(self, response: Any) -> NDArray[Any]:
        try:
            at = [tensor.name for tensor in response.outputs].index(self._wanted[0])
            tensor, raw = response.outputs[at], response.raw_output_contents
            dtype, field = DATATYPES[tensor.datatype]
            flat = np.frombuffer(raw[at], dtype) if raw else np.array(getattr(tensor.contents, field), dtype)
            return flat.reshape(tensor.shape)
        except (ValueError, LookupError, OverflowError):
            raise InputError(
                f"The output {self._wanted[0]!r} of {self._name} is not a whole tensor of numbers."
            ) from None

    def run(self, observations: Pixels, attention: bool = False, carried: Carried | None = None) -> Outputs:
        requests = [self._request(observations[at : at + self._rows]) for at in range(0, len(observations), self._rows)]
        flat = np.concatenate([self._output(answer).ravel() for answer in self._server.ask("ModelInfer", *requests)])
        count = len(self.spec.actions)
        values = flat[:, None] == np.arange(count) if self._picks else flat
        if (
            values.size != len(observations) * count
            or np.isnan(flat).any()
            or (self._picks and values.sum() != len(flat))
        ):
            raise InputError(
                f"{self._name} answered {flat[:20]}, which is no choice among {count} actions for each frame."
            )
        return Outputs(values.reshape(-1, count).astype(np.float32), None)


class InferencePolicy(LocalPolicy):
    """The model at `grpc[s]://HOST:PORT/MODEL[?OPTIONS]`, on any Open Inference Protocol server."""

    def __init__(self, url: str, env_id: str | None = None) -> None:
        address, name, query = _split(url)
        if not name:
            raise InputError(f"The protocol cannot list a server's models. Name one: grpc://{address}/MODEL.")
        options = {key.replace("-", "_"): value for key, value in parse_qsl(query, keep_blank_values=True)}
        if "env" in options:
            raise InputError("Name the environment with --env, and not in the address.")
        hints = AddressHints.read(options | {"env": env_id})
        self._server = Server(address, url.startswith("grpcs://"), hints.token_file)
        try:
            super().__init__(name, ServedNetwork(self._server, name, hints))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._server.close()
