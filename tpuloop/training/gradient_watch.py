"""Notice when gradients are used, or made, by code that does not tell us."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class GradientWatch:
    """Calls `on_use` just before any watched gradient is first read or changed."""

    def __init__(self, on_use: Callable[[], None]) -> None:
        self._on_use = on_use
        self._watched: list[tuple[Tensor, type[Tensor]]] = []
        self._subclass = functools.cache(self._make_subclass)
        self._versions: dict[Tensor, tuple[weakref.ref[Tensor], int]] = {}

    def start(self, parameters: Sequence[Tensor]) -> None:
        """torch tells a subclass of every use, and other tensors run at full speed meanwhile."""
        grads = {parameter.grad for parameter in parameters if parameter.grad is not None}
        self._watched = [(grad, type(grad)) for grad in grads]
        for grad, kind in self._watched:
            grad.__class__ = self._subclass(kind)

    def stop(self) -> None:
        for grad, kind in self._watched:
            grad.__class__ = kind
        self._watched = []

    def remember(self, parameters: Sequence[Tensor]) -> None:
        self._versions = {
            p: (weakref.ref(p.grad), p.grad._version) for p in parameters if p.grad is not None
        }

    def changed(self, parameters: Sequence[Tensor]) -> bool:
        """Whether any gradient was made or added to since `remember`. Autograd tells no one."""
        for parameter in parameters:
            if parameter.grad is not None:
                grad, version = self._versions.get(parameter, (lambda: None, 0))
                if grad() is not parameter.grad or version != parameter.grad._version:
                    return True
        return False

    def _make_subclass(self, kind: type[Tensor]) -> type[Tensor]:
        def use(_kind: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.stop()
            self._on_use()
            return function(*args, **(kwargs or {}))

        return type(kind.__name__, (kind,), {"__torch_function__": classmethod(use)})
