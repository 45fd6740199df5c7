"""The servers that benchmarks/serving.py compares with: python serving_peers.py KIND PORT FOLDER.

Each runs the ONNX file that PEER_MODEL names on ready stacks, and binds to loopback. Triton and MLServer also import
this file, from their own environments, as their model's code.
"""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def open_model():
    """With several threads, they spin while they wait, as is ONNX Runtime's default."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = int(os.environ["PEER_THREADS"])
    provider = f"{os.environ['PEER_DEVICE'].upper()}ExecutionProvider"
    if provider.startswith("CUDA"):
        ort.preload_dlls()
    session = ort.InferenceSession(os.environ["PEER_MODEL"], options, providers=[provider])
    assert session.get_providers()[0] == provider
    shape = session.get_inputs()[0].shape[1:]
    return lambda names, data: session.run(names, {"observation": np.frombuffer(data, np.uint8).reshape(-1, *shape)})


def grpcio(port, _):
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from tritonclient.grpc import service_pb2 as pb

    run = open_model()

    def infer(request, _):
        outputs = run([output.name for output in request.outputs], request.raw_input_contents[0])
        return pb.ModelInferResponse(raw_output_contents=[output.tobytes() for output in outputs])

    call = grpc.unary_unary_rpc_method_handler(
        infer, pb.ModelInferRequest.FromString, pb.ModelInferResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler("inference.GRPCInferenceService", {"ModelInfer": call})
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def websocket(port, _):
    import asyncio
    from contextlib import suppress

    import msgpack
    from websockets import ConnectionClosed
    from websockets.asyncio.server import serve

    run = open_model()

    async def answer(connection):
        with suppress(ConnectionClosed):
            async for message in connection:
                await connection.send(msgpack.packb([output.tobytes() for output in run(*msgpack.unpackb(message))]))

    async def main():
        async with serve(answer, "127.0.0.1", port, compression=None, max_size=None, ping_interval=None) as server:
            await server.serve_forever()

    asyncio.run(main())


class TritonPythonModel:
    """PyTriton's tritonserver has only the Python backend."""

    def initialize(self, _):
        self.run = open_model()

    def execute(self, requests):
        import triton_python_backend_utils as backend

        stacks = [backend.get_input_tensor_by_name(request, "observation").as_numpy() for request in requests]
        names = list(requests[0].requested_output_names())
        outputs = self.run(names, stacks[0] if len(stacks) == 1 else np.concatenate(stacks))
        responses, end = [], 0
        for stack in stacks:
            end += len(stack)
            parts = [backend.Tensor(n, rows[end - len(stack) : end]) for n, rows in zip(names, outputs, strict=True)]
            responses.append(backend.InferenceResponse(parts))
        return responses


def triton(port, folder):
    packages = Path(sysconfig.get_path("purelib"))
    home, model = packages / "pytriton" / "tritonserver", folder / "models" / "policy"
    (model / "1").mkdir(parents=True)
    shutil.copy(__file__, model / "1" / "model.py")
    for part in ("backends/python", f"python_backend_stubs/{sysconfig.get_python_version()}"):
        shutil.copytree(home / part, folder / "python", dirs_exist_ok=True)
    (model / "config.pbtxt").write_text(f"""
        backend: "python"
        max_batch_size: 32
        dynamic_batching {{}}
        instance_group {{ kind: KIND_CPU count: {os.environ["PEER_COPIES"]} }}
        input {{ name: "observation" data_type: TYPE_UINT8 dims: [-1, -1, -1] }}
        output {{ name: "values" data_type: TYPE_FP32 dims: [-1] }}
        output {{ name: "attention" data_type: TYPE_FP32 dims: [-1, -1] }}""")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ["LD_LIBRARY_PATH"] = (
        f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}:{home / 'lib'}"
    )
    flags = {"model-repository": model.parent, "backend-directory": folder, "allow-http": 0, "allow-metrics": 0}
    flags |= {"grpc-address": "127.0.0.1", "grpc-port": port}
    os.execv(home / "bin" / "tritonserver", ["tritonserver", *(f"--{name}={value}" for name, value in flags.items())])


if "mlserver" in sys.modules:
    from mlserver import MLModel
    from mlserver.types import InferenceResponse, ResponseOutput

    class MLServerModel(MLModel):
        """Tensors travel as BYTES, which MLServer handles several times faster than numbers."""

        async def load(self):
            self.run = open_model()
            return True

        async def predict(self, request):
            names = [output.name for output in request.outputs]
            outputs = [
                ResponseOutput(name=name, datatype="BYTES", shape=[1], data=[output.tobytes()])
                for name, output in zip(names, self.run(names, request.inputs[0].data[0]), strict=True)
            ]
            return InferenceResponse(model_name=self.name, outputs=outputs)


def mlserver(port, folder):
    shutil.copy(__file__, folder / "peer.py")
    settings = {"host": "127.0.0.1", "grpc_port": port, "http_port": 0, "metrics_endpoint": None}
    (folder / "settings.json").write_text(json.dumps(settings | {"parallel_workers": 0, "debug": False}))
    (folder / "model-settings.json").write_text(json.dumps({"name": "policy", "implementation": "peer.MLServerModel"}))
    os.chdir(folder)
    os.execv(Path(sys.executable).with_name("mlserver"), ["mlserver", "start", "."])


if __name__ == "__main__":
    {peer.__name__: peer for peer in (grpcio, websocket, triton, mlserver)}[sys.argv[1]](
        int(sys.argv[2]), Path(sys.argv[3])
    )
