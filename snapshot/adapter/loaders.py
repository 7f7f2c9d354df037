"""The loaders inside Lightning's loops, and the batch counts that follow from them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import attrs
from lightning_utilities.core.inheritance import get_all_subclasses
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader

from snapshot.adapter.classes import Loaders, Trainer, is_a, module_for


@attrs.frozen
class Stage:
    """The data of one of a Trainer's loops. "val" is the validation inside a fit, and "validate" a run of its own."""

    trainer: Trainer
    name: str

    @classmethod
    def all_of(cls, trainer: Trainer) -> list["Stage"]:
        return [cls(trainer, name) for name in ("train", "val", "validate", "test", "predict")]

    @property
    def loop(self) -> Any:
        if self.name in ("train", "val"):
            return self.trainer.fit_loop if self.name == "train" else self.trainer.fit_loop.epoch_loop.val_loop
        return getattr(self.trainer, f"{self.name}_loop")

    @property
    def source(self) -> Any:
        """The module, the datamodule or the ready-made loaders that the data comes from."""
        return self.loop._data_source.instance

    @property
    def loaders(self) -> list[Any] | None:
        """The loaders in use, or None until they are built."""
        combined = self.loop._combined_loader
        return None if combined is None else list(combined.flattened)

    def set_source(self, source: object) -> None:
        self.loop._data_source.instance = source

    def build(self) -> None:
        """Have Lightning build the loaders, if they are not there."""
        state = self.trainer.state
        before, state.stage = state.stage, self._running
        try:
            if self.loop._combined_loader is None:
                with loader_classes_kept():
                    self.loop.setup_data()
        finally:
            state.stage = before

    def use(self, loaders: list[Any] | None) -> None:
        """Put these loaders in place of the stage's own, where it has as many."""
        if loaders is None or (self.name == "val" and not self.trainer.enable_validation):
            return
        self.build()
        combined = self.loop._combined_loader
        if combined is not None and len(combined.flattened) == len(loaders):
            combined.flattened[:] = loaders  # in place, since the live iterator shares the list
            combined.flattened = combined.flattened
            self.recount()

    def ask(self) -> list[Any]:
        """New loaders from the source, as it gives them. No iterator starts."""
        connector = module_for(self.trainer, "trainer.connectors.data_connector")
        with loader_classes_kept():
            combined = _combined(connector._request_dataloader(self.loop._data_source))
        if self.trainer.overfit_batches > 0:
            connector._resolve_overfit_batches(combined, self._running)
        return list(combined.flattened)

    def renew(self) -> None:
        """Ask a fit's source for loaders again, and use them without starting an iterator, which would draw."""
        trainer = self.trainer
        if self.loop._combined_loader is None:
            return
        connector = module_for(trainer, "trainer.connectors.data_connector")
        fitting = module_for(trainer, "trainer.states").TrainerFn.FITTING
        fresh = [connector._process_dataloader(trainer, fitting, self._running, each) for each in self.ask()]
        epoch = trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]
        for loader in fresh:
            module_for(trainer, "loops.fit_loop")._set_sampler_epoch(loader, epoch)
        self.use(fresh)

    def take_over(self, live: Any, copy: Callable[[Any], Any]) -> None:
        """Give a fresh loop copies of the loaders of the `live` one, with its counts. No iterator starts."""
        loop, theirs = self.loop, live._combined_loader
        loop._combined_loader = combined = map_loaders(copy, theirs)
        if self.name == "val":
            loop._max_batches, loop._last_val_dl_reload_epoch = list(live._max_batches), live._last_val_dl_reload_epoch
            return
        loop.max_batches, loop._last_train_dl_reload_epoch = live.max_batches, live._last_train_dl_reload_epoch
        combined.limits = theirs.limits
        combined._iterator = type(theirs._iterator)(combined.flattened, combined.limits)  # it gives the length
        loop._data_fetcher = type(live._data_fetcher)()
        loop._data_fetcher.setup(combined)

    def drop(self) -> None:
        """Have the loaders be built again when they are next needed."""
        self.loop._combined_loader = self.loop._data_fetcher = None

    def counts(self) -> list[Any]:
        """The batches of each loader, as Lightning would count them now. It does so only when it builds them."""
        count = module_for(self.trainer, "trainer.connectors.data_connector")._parse_num_batches
        limit = getattr(self.trainer, f"limit_{self.name}_batches")
        return [count(self._running, length_of(loader), limit) for loader in self.loaders or ()]

    def recount(self, limits: list[Any] | None = None) -> None:
        """Bring a fit's number of batches, and when to validate, in line with the loaders, or with these `limits`."""
        combined = self.loop._combined_loader
        if combined is None:
            return
        limits = self.counts() if limits is None else limits
        if self.name != "train":
            self.loop._max_batches = limits
            return
        combined.limits = limits
        if combined._iterator is not None:
            combined._iterator.limits = limits
            set_epoch_length(self.trainer, combined._iterator.__len__())

    @property
    def _running(self) -> Any:
        return module_for(self.trainer, "trainer.states").RunningStage("validate" if self.name == "val" else self.name)


@contextmanager
def loader_classes_kept() -> Iterator[None]:
    """Undo Lightning's patches of the loader classes, which it leaves if a `*_dataloader` hook raises."""
    try:
        yield
    except BaseException:
        classes = {DataLoader, BatchSampler, *get_all_subclasses(DataLoader), *get_all_subclasses(BatchSampler)}
        for cls, name in itertools.product(classes, ("__init__", "__setattr__", "__delattr__")):
            if f"__old{name}" in vars(cls):
                setattr(cls, name, getattr(cls, f"__old{name}"))
                delattr(cls, f"__old{name}")
        raise


def plain_loaders_in(loaders: Loaders) -> list[DataLoader]:
    return [each for each in _combined(loaders).flattened if isinstance(each, DataLoader)]


def _combined(loaders: Loaders) -> Any:
    return loaders if is_a(loaders, "CombinedLoader") else CombinedLoader(loaders)


def is_ready_made(source: object) -> bool:
    return source is not None and not is_a(source, "LightningModule", "LightningDataModule")


def passed_loaders(trainer: Trainer) -> dict[str, Any]:
    return {stage.name: stage.source for stage in Stage.all_of(trainer) if is_ready_made(stage.source)}


def has_batches_left(trainer: Trainer) -> bool:
    return not trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def set_epoch_length(trainer: Trainer, batches: float) -> None:
    loop = Stage(trainer, "train").loop
    loop.max_batches = batches
    if loop._data_fetcher is not None and batches != float("inf"):
        loop._data_fetcher.length = batches
        loop._data_fetcher.done = loop._data_fetcher.fetched >= batches
    if getattr(trainer, "_val_check_time_interval", None) is not None:
        trainer.val_check_batch = None
    elif isinstance(trainer.val_check_interval, int):
        trainer.val_check_batch = trainer.val_check_interval
    else:
        share = batches * trainer.val_check_interval
        trainer.val_check_batch = share if batches == float("inf") else max(1, int(share))


def length_of(sized: Any) -> Any:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return float("inf")


def batch_size_of(loader: object) -> int | None:
    """A loader's batch size, if it has one. For a collection of loaders, that of the first."""
    if is_a(loader, "CombinedLoader"):
        return batch_size_of(loader.flattened)
    if isinstance(loader, Mapping | list | tuple):
        first = next(iter(loader.values() if isinstance(loader, Mapping) else loader), None)
        return batch_size_of(first) if holds_loaders(first) else None
    if isinstance(inner := getattr(loader, "dataset", None), DataLoader):  # a wrapper, whose own sampler is unused
        return batch_size_of(inner)
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def holds_loaders(value: Any) -> bool:
    return isinstance(value, DataLoader | Mapping | list | tuple) or is_a(value, "CombinedLoader")


def map_loaders(change: Callable[[Any], Any], loaders: Loaders) -> Any:
    """The same lists, dicts and CombinedLoaders, with `change(loader)` in place of each loader."""
    if is_a(loaders, "CombinedLoader"):
        return type(loaders)(map_loaders(change, loaders.iterables), loaders._mode)
    if isinstance(loaders, Mapping):
        return {key: map_loaders(change, each) for key, each in loaders.items()}
    if isinstance(loaders, list | tuple) and loaders and all(map(holds_loaders, loaders)):
        return type(loaders)(map_loaders(change, each) for each in loaders)
    return change(loaders)
