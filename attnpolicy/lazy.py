"""Names that a package imports on first use, so that `--help` loads next to nothing, and a client no ONNX Runtime."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def on_first_use(package: str, homes: dict[str, tuple[str, ...]]) -> Callable[[str], Any]:
    """Return the package's `__getattr__`. `homes` gives the names in each of its modules."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
