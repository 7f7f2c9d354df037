"""Keep an undo log from holding device memory. With the values on the host, it needs no tensor that the run drops."""

import collections
import weakref

import torch

from snapshot.objects.undo import Entry, UndoLog, plain_torch

_REPLACEABLE = ("dict", "ordered", "list", "deque")


class StandIn:
    """Takes a tensor's place in the log. A call gives that tensor, or an empty one to fill if it has gone."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._dtype, self._device = weakref.ref(tensor), tensor.dtype, tensor.device

    def __call__(self) -> torch.Tensor:
        if (tensor := self._tensor()) is None:
            tensor = torch.empty(0, dtype=self._dtype, device=self._device)
            self._tensor = weakref.ref(tensor)
        return tensor


def hold_weakly(log: UndoLog) -> dict[int, StandIn]:
    """Swap the log's accelerator tensors for stand-ins where it can. Return those by the `id` of their tensors."""
    entries = _droppable(log)
    if not entries:
        return {}
    stand_ins = {id(entry.obj): StandIn(entry.obj) for entry in entries}
    for holder in log.entries.values():
        for held, pairs in (
            (holder.attributes, (holder.attributes or {}).items()),
            (holder.items, enumerate(holder.items or ())),
        ):
            log.loose += [(held, key, stand_ins[id(value)]) for key, value in pairs if id(value) in stand_ins]
    for held, key, recall in log.loose:
        if isinstance(recall, StandIn):
            held[key] = recall
    for entry in entries:
        del log.entries[id(entry.obj)]
        entry.obj = stand_ins[id(entry.obj)]
        log.entries[id(entry.obj)] = entry
        log.loose.append((vars(entry), "obj", entry.obj))
    return stand_ins


def _droppable(log: UndoLog) -> list[Entry]:
    """The entries of the accelerator tensors that a new tensor could replace: not keys, nor any that share memory."""
    with plain_torch():
        memory = {each: (each.obj.device, each.obj.untyped_storage().data_ptr()) for each in log.on_devices()}
    if not memory:
        return []
    users = collections.Counter(memory.values())
    fixed: set[int] = set()
    for holder in log.entries.values():
        fixed.update(map(id, holder.keys or ()))
        if holder.shape.kind not in _REPLACEABLE:
            fixed.update(map(id, holder.items or ()))
    alone = [entry for entry, place in memory.items() if users[place] == 1]
    return [entry for entry in alone if entry.cls is torch.Tensor and id(entry.obj) not in fixed]
