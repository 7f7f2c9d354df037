"""Give a fit's loops new iterators that stand where the captured ones stood."""

from typing import Any

from snapshot.adapter import cursors, position
from snapshot.adapter.generators import generators_kept
from snapshot.adapter.hooks import before_next
from snapshot.adapter.job import Job
from snapshot.adapter.loaders import Stage, set_epoch_length
from snapshot.errors import listing, warn
from snapshot.resume import replay
from snapshot.trainer.undo import ByKind, undone

_EPOCH_IS_OVER = ("on_train_epoch_end", *replay.FINISHED)


def seek_data(job: Job, values: ByKind) -> None:
    trainer, data, hook = job.trainer, values["data"], values["loops"]["hook"]
    place = data.get("place")
    train, val = position.iterating(trainer, "train"), Stage(trainer, "val").loaders or []
    if place is None or len(train) != len(place["cursors"]):
        return
    between_epochs = hook in _EPOCH_IS_OVER or (hook == "on_train_epoch_start" and trainer.current_epoch > 0)
    places = {"train": place, "val": data.get("val_place")}
    last = {stage: position.last_batch(each) for stage, each in places.items() if each}
    if last["train"] is None:
        last["train"] = _batch_of_the_hook(values["loops"], train)
    sought: dict[str, list[Any]] = {}
    lost = []
    with undone(trainer, train, val, job.datamodule, checks=not between_epochs):
        for stage, each in places.items():
            for loader, cursor in position.with_cursors(trainer, stage, each):
                if position.has_workers_running(loader):
                    cursors.forget_workers(loader)
                iterator, exact = cursors.seek(loader, cursor, load=not between_epochs, last=last.get(stage))
                sought.setdefault(stage, []).append(iterator)
                if not exact:
                    lost.append(loader)
    for stage, iterators in sought.items():
        position.write_place(trainer, stage, places[stage], iterators)
    recipe = place["cursors"][0].get("regrouped")
    if recipe and not between_epochs:
        set_epoch_length(trainer, recipe["batches"])
        before_next(trainer, trainer.fit_loop, "on_advance_start", Stage(trainer, "train").recount)
    with generators_kept():  # persistent workers draw their seed once, and the captured run had done so
        for loader, running in zip(val, place["validation_workers"], strict=False):
            if running and not position.has_workers_running(loader):
                iter(loader)
    _warn_of_differences(train, val, lost, is_first_epoch=trainer.current_epoch == 0 and not between_epochs)


def _batch_of_the_hook(loops: dict[str, Any], train: list[Any]) -> Any:
    """The batch that the snapshot's hook was given. Hooks may have changed it, so it can only confirm a place."""
    is_single = len(train) == 1 and not getattr(train[0], "num_workers", 0)
    if loops["hook"] != "on_train_batch_end" or not is_single or not loops.get("arguments"):
        return None
    _, batch, _ = loops["arguments"]
    return batch


def _warn_of_differences(train: list[Any], val: list[Any], lost: list[Any], *, is_first_epoch: bool) -> None:
    names = {id(loader): f"trainer.val_dataloaders[{index}]" for index, loader in enumerate(val)}
    names |= {id(loader): f"trainer.train_dataloader[{index}]" for index, loader in enumerate(train)}
    if lost:
        paths = [names[id(each)] for each in lost]
        warn(
            f"The order of {listing(paths)} for the rest of this epoch could not be recovered. Give the loader a "
            "`state_dict`, as torchdata's StatefulDataLoader has, or capture at the end of an epoch."
        )
    aged = [names[id(each)] for each in train if position.has_workers_running(each) and not cursors.is_stateful(each)]
    if aged and not is_first_epoch:
        warn(
            f"The persistent workers of {listing(aged)} have started afresh. The order of the data is kept, but what "
            "they draw at random is not. For an exact resume, use persistent_workers=False."
        )
