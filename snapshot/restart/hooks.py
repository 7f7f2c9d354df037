"""The hooks that a run has removed from its model. No snapshot holds a hook, and each start adds them again."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import nn

from snapshot.objects.nodes import hook_names, is_hook_table


class RemovedHooks:
    """Knows a hook by its place and its name. `gone` counts those that earlier starts have removed."""

    def __init__(self, model: nn.Module, gone: dict[str, int]) -> None:
        self._model, self._first, self._gone = model, collections.Counter(gone), collections.Counter(gone)

    def note_first(self) -> None:
        """Once the start hooks have run."""
        self._first |= self._count()

    def gone(self) -> dict[str, int]:
        return dict(self._first - self._count())

    def remove_again(self) -> None:
        for name, table, key in list(_hooks_of(self._model)):
            if self._gone[name] > 0:
                self._gone[name] -= 1
                del table[key]

    def _count(self) -> collections.Counter[str]:
        return collections.Counter(name for name, _, _ in _hooks_of(self._model))


def _hooks_of(model: nn.Module) -> Iterator[tuple[str, dict[int, Any], int]]:
    tables = [
        (f"{path}.{name}", table)
        for path, module in model.named_modules()
        for name, table in vars(module).items()
        if name.endswith("_hooks") and is_hook_table(name, table)
    ]
    tables += [(path, each._backward_hooks or {}) for path, each in model.named_parameters()]
    return ((f"{path} {hook_names([hook])}", table, key) for path, table in tables for key, hook in table.items())
