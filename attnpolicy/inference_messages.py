"""The Open Inference Protocol's messages, for the server and for the client of other people's servers."""

from importlib.resources import files
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

DATATYPES = {  # the protocol's name: NumPy's, and the field for contents that are not raw
    "BOOL": ("?", "bool_contents"),
    "UINT8": ("u1", "uint_contents"),
    "INT32": ("<i4", "int_contents"),
    "INT64": ("<i8", "int64_contents"),
    "FP16": ("<f2", "fp32_contents"),
    "FP32": ("<f4", "fp32_contents"),
    "FP64": ("<f8", "fp64_contents"),
}

# A pool of our own: in protobuf's default one, these names would clash with tritonclient's and KServe's.
POOL = descriptor_pool.DescriptorPool()
_STORED = descriptor_pb2.FileDescriptorSet.FromString((files("attnpolicy._rpc") / "inference.binpb").read_bytes())
_FILE = POOL.AddSerializedFile(_STORED.file[0].SerializeToString())

SERVICE = _FILE.services_by_name["GRPCInferenceService"]
oip: Any = SimpleNamespace(
    **{name: message_factory.GetMessageClass(kind) for name, kind in _FILE.message_types_by_name.items()}
)
