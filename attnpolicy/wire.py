"""What the client and the server agree on beyond protos/policy.proto."""

import re

from attnpolicy._rpc import policy_pb2 as pb
from attnpolicy.errors import InputError
from attnpolicy.policy import Saliency

SERVICE = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
MAX_MESSAGE = 64 * 2**20  # bytes: two raw 4K frames

SALIENCY: dict[Saliency | None, pb.Saliency] = {None: pb.SALIENCY_UNSPECIFIED, "attention": pb.SALIENCY_ATTENTION}


def split_address(address: str) -> tuple[str, int]:
    """Return the host, with its brackets if it is IPv6, and the port."""
    found = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):([0-9]{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"{address!r} is not an address. Write HOST:PORT, such as 127.0.0.1:50051.")
    return found[1], int(found[2])
