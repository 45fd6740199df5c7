"""What the tests of all three learners share."""

from threading import Event

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attnpolicy.training import trainer

CPU = torch.device("cpu")


class Recording(TorchDispatchMode):
    """A stand-in for CUDA capture: it keeps each operation with its Python arguments and the tensors that it used."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        by_index = operation is torch.ops.aten.index.Tensor and all(
            i is None or i.dtype == torch.int64 for i in args[1]
        )
        assert not waits or by_index, f"{operation} would wait for the device"
        result = operation(*args, **kwargs or {})
        if operation.namespace != "profiler":
            self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        fresh = {}
        for operation, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda old: fresh.get(id(old), old), (args, kwargs))
            fresh.update(zip(map(id, tree_leaves(result)), tree_leaves(operation(*args, **kwargs)), strict=True))


class Stop(trainer.Watcher):
    def __init__(self, step):
        self.step, self.event = step, Event()

    def advance(self, step, score):
        if step >= self.step:
            self.event.set()
