"""Objects as they were at one moment, to go back to in place."""

import torch

from snapshot.objects.generators import generators_in_use
from snapshot.objects.shapes import Unwalked
from snapshot.objects.undo import UndoLog
from snapshot.objects.walk import Walk


class Rewindable(Unwalked):
    """Some objects as they were at one moment. As a context, it rewinds on every exit."""

    def __init__(self, log: UndoLog) -> None:
        self._log = log

    def rewind(self) -> None:
        """Put everything back, in place. Ctrl-C waits until that is done."""
        self._log.put_back()
        self._log.warn_of_changes()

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
    roots = {f"objects[{number}]": each for number, each in enumerate(objects)}
    # An array that is named outright is state, however large.
    arrays = [
        name for name, each in roots.items() if isinstance(each, torch.Tensor) or hasattr(each, "__array_interface__")
    ]
    # MPS does not tell whether it has been started.
    generators = generators_in_use(torch.device("mps") if torch.backends.mps.is_available() else None)
    log = Walk({"random": generators, **roots}, whole=arrays).in_memory()
    log.warn_of_one_shots()
    return Rewindable(log)
