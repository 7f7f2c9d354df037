"""`rewindable`: the undo log alone, for any objects."""

from collections.abc import Sequence

import torch

from snapshot.kinds.generators import generators_in_use
from snapshot.restoring import uninterrupted, warn_of_changes_in
from snapshot.taking import Stash, warn_of_one_shots


class Rewindable:
    """Some objects as they were at one moment. As a context, it rewinds on every exit."""

    def __init__(self, objects: Sequence[object]) -> None:
        roots = {f"objects[{number}]": each for number, each in enumerate(objects)}
        # An array that is named outright is state, however large.
        arrays = [
            name
            for name, each in roots.items()
            if isinstance(each, torch.Tensor) or hasattr(each, "__array_interface__")
        ]
        self._stash = Stash(
            {"random": generators_in_use("mps" if torch.backends.mps.is_available() else None), **roots},
            stop_at=(),
            weights=True,
            whole=arrays,
        )
        warn_of_one_shots(self._stash.log)

    def rewind(self) -> None:
        """Put everything back, in place. Ctrl-C waits until that is done."""
        with uninterrupted():
            self._stash.put_back()
            self._stash.log.put_back_generators()
        warn_of_changes_in(self._stash.log)

    def __enter__(self) -> "Rewindable":
        return self

    def __exit__(self, *error: object) -> None:
        self.rewind()


def rewindable(*objects: object) -> Rewindable:
    """Remember modules, optimizers or any other objects, and the global random generators. It needs no Trainer.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer, before = torch.optim.Adam(model.parameters()), model.weight.clone()
    >>> with rewindable(model, optimizer):
    ...     model(torch.rand(2)).backward()
    ...     optimizer.step()
    >>> torch.equal(model.weight, before), model.weight.grad, len(optimizer.state)
    (True, None, 0)
    """
    return Rewindable(objects)
