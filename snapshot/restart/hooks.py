"""The hooks that a run has removed from its model. No snapshot holds a hook, and each start adds them again."""

import collections
from typing import Any

from torch import nn

from snapshot.objects.nodes import hook_names, is_hook_table

Hooks = dict[str, list[tuple[dict[int, Any], int]]]  # by their place and name, each as its table and its key there


class RemovedHooks:
    """For each place and name that has lost a hook, `left` says which of the first ones are still there."""

    def __init__(self, model: nn.Module, left: dict[str, list[bool]]) -> None:
        self._model, self._left = model, left
        self._first: Hooks = {}

    def note_first(self) -> None:
        """Once the start hooks have run."""
        self._first = self._first or _hooks_of(self._model)

    def note_last(self) -> None:
        """Before the end hooks tidy up. A run with higher limits would still have what they remove."""
        self._left, self._first = self.left(), {}

    def left(self) -> dict[str, list[bool]]:
        now = _hooks_of(self._model) if self._first else {}
        counts = {name: len(now.get(name, ())) for name in self._first}
        earlier = {name: each for name, each in self._left.items() if counts.get(name, 0) < len(each)}
        fewer = {name: hooks for name, hooks in self._first.items() if counts[name] < len(hooks)}
        return earlier | {name: [key in table for table, key in hooks] for name, hooks in fewer.items()}

    def remove_again(self) -> None:
        """Leave a name alone if this start has added another number of them, as it may by the epoch."""
        for name, hooks in self._first.items():
            if len(self._left.get(name, ())) == len(hooks):
                for (table, key), is_left in zip(hooks, self._left[name], strict=True):
                    if not is_left:
                        table.pop(key, None)


def _hooks_of(model: nn.Module) -> Hooks:
    tables = [
        (f"{path}.{name}", table)
        for path, module in model.named_modules()
        for name, table in vars(module).items()
        if name.endswith("_hooks") and is_hook_table(name, table)
    ]
    tables += [(path, each._backward_hooks or {}) for path, each in model.named_parameters()]
    found: Hooks = collections.defaultdict(list)
    for path, table in tables:
        for key, hook in table.items():
            found[f"{path} {hook_names([hook])}"].append((table, key))
    return dict(found)
