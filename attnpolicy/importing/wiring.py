"""Which of a network's ports are its frames, its values and its memory."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto

from attnpolicy.errors import InputError, UnknownNameError
from attnpolicy.frames import Floats, Pixels

from .feeding import Arrays, Feed, Port, constants, count_values, find_feed, image_port, pick
from .graphs import input_ports, shown_layout
from .hints import Hints

Original = Callable[[Arrays], Arrays]  # the network as it came, for one decision

MAX_STATE = 2**20
# What tells the two ends of one state apart: h_in and h_out, c0 and cn, state and next_state.
AFFIXES = re.compile(r"^(in|out|input|output|prev|next|new|initial|final)_|_?(in|out|input|output|prev|next|new|0|n)$")


@dataclass(frozen=True)
class Wiring:
    feed: Feed
    values: str  # the output with the Q-values or logits
    actions: int
    states: dict[Port, str]  # each state input, and the output that is fed back to it
    reward: Port | None
    constants: Arrays

    @property
    def state_size(self) -> int:
        return sum(port.filled(0).size for port in self.states)

    def __str__(self) -> str:
        feed = self.feed
        image = f"{feed.port} as {feed.layout}, with pixels from 0 to {255 // feed.divisor}"
        states = (f"{port.name!r} from {output!r}" for port, output in self.states.items())
        return "; ".join((image, f"values from {self.values!r}", *states))

    def decide(self, original: Original, observation: Pixels, state: Floats, reward: float) -> tuple[Floats, Floats]:
        """Make one decision with the original network. Return its output and its next state, both flat."""
        inputs = {self.feed.port.name: self.feed.pixels(observation[None])} | self.constants
        for port in self.states:
            blank = port.filled(0)
            inputs[port.name], state = state[: blank.size].reshape(blank.shape).astype(port.dtype), state[blank.size :]
        if self.reward:
            inputs[self.reward.name] = self.reward.filled(reward)
        outputs = original(inputs)
        after = [np.zeros(0), *(outputs[name].ravel() for name in self.states.values())]
        return outputs[self.values].ravel().astype(np.float32), np.concatenate(after).astype(np.float32)


def find_wiring(graph: GraphProto, original: Original, hints: Hints) -> Wiring:
    """Read the wiring off the graph and one run of it, and ask for what those do not show."""
    ports = input_ports(graph)
    image = image_port(ports, hints)
    feed = find_feed(image, hints, shown_layout(graph, image.name) if len(image.shape) == 4 else None)
    others = [port for port in ports if port.name != image.name]
    fixed = constants(others, hints)
    outputs = original({port.name: port.filled(0) for port in (image, *others)} | fixed)
    others = [port for port in others if port.name not in fixed]
    reward = next((port for port in others if port.name == "reward" and port.filled(0).size == 1), None)
    states = _pair([port for port in others if port != reward or len(others) == 1], outputs, hints)
    values = pick("output", [name for name in outputs if name not in states.values()], "values", hints)
    wiring = Wiring(feed, values, count_values(values, outputs[values]), states, reward, fixed)
    if wiring.state_size > MAX_STATE:
        raise InputError(f"The network's state has {wiring.state_size:,} numbers, and the limit is {MAX_STATE:,}.")
    return wiring


def _pair(ports: list[Port], outputs: Arrays, hints: Hints) -> dict[Port, str]:
    for name, output in hints.state.items():
        if name not in (names := [port.name for port in ports]):
            raise InputError(f"{name!r} is not among the network's inputs that could be state, which are {names}.")
        if output not in outputs:
            raise UnknownNameError("output", output, outputs)
    pairs: dict[Port, str] = {}
    for port in sorted(ports, key=lambda port: port.name not in hints.state):
        blank = port.filled(0)
        free = [name for name in outputs if name not in (*pairs.values(), hints.values)]
        fitting = [name for name in free if (outputs[name].shape, outputs[name].dtype) == (blank.shape, blank.dtype)]
        alike = [name for name in fitting if AFFIXES.sub("", name.lower()) == AFFIXES.sub("", port.name.lower())]
        if port.name in hints.state:
            found = [name for name in fitting if name == hints.state[port.name]]
        else:  # a lone number, such as `done`, fits a critic's value by chance
            found = alike or (fitting if blank.size > 1 and len(outputs) == len(ports) + 1 else [])
        if len(found) != 1:
            listed = ", ".join(f"{name} {list(output.shape)}" for name, output in outputs.items())
            raise InputError(
                f"The network also takes {port}. If that is recurrent state, name the output of the same shape that "
                f"feeds it: {hints.spell('state', f'{port.name}=OUTPUT')}. The outputs are {listed}. "
                f"To hold it at one value instead, pass {hints.spell('constant', f'{port.name}=0')} or another number."
            )
        pairs[port] = found[0]
    return pairs
