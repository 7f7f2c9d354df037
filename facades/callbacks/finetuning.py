"""`Finetuning`."""

from collections.abc import Callable
from typing import Any, TypeVar

import pytorch_lightning

from facades.asking import Search
from facades.callbacks.unfreezing import Unfreezing
from facades.signatures import arguments_checked, shown_as
from finders.batch_size.find import SIZE_DEFAULTS, SizeOptions
from finders.learning_rate.find import RATE_DEFAULTS, RateOptions
from finders.options import OwnOptions
from snapshot.interface import AnyTrainer

Class = TypeVar("Class", bound=type)


class FinetuningBase(Unfreezing):
    """Finetune by a strategy, and search for the batch size and then the rate each time more of the model trains.

    Args:
        strategy: "no_freeze", "freeze", ("freeze_unfreeze", epoch), ("unfreeze_milestones", ((first, second),
            layers)), or a Lightning BaseFinetuning callback to wrap.
        modules: What to freeze: modules, or their names. By default `modules_to_freeze()`, or else `backbone`.
        train_bn: Keep BatchNorm layers training while the rest is frozen.
        lr_find: Whether to tune the rate, or the arguments of that search.
        scale_batch_size: Whether to tune the batch size, or the arguments of that search.
    """

    @arguments_checked
    def __init__(
        self,
        strategy: Any,
        *,
        modules: Any = None,
        train_bn: bool = True,
        lr_find: bool | dict[str, Any] = True,
        scale_batch_size: bool | dict[str, Any] = False,
    ) -> None:
        super().__init__(strategy, modules, train_bn)
        self._updates_rate = True
        if isinstance(lr_find, dict):
            lr_find = {"num_training" if key == "num_training_steps" else key: each for key, each in lr_find.items()}
            self._updates_rate = lr_find.pop("update_attr", True)
        self._rate_options = _options(RateOptions, lr_find, "lr_find")
        self._sizing = _options(SizeOptions, scale_batch_size, "scale_batch_size")

    @property
    def results(self) -> dict[int, dict[str, Any]]:
        """By epoch, the results of the searches made in it, under "scale_batch_size" and "lr_find"."""
        found: dict[int, dict[str, Any]] = {}
        for name, record in self._records().items():
            for epoch, result in record.results.items():
                found.setdefault(epoch, {})[name] = result
        return dict(sorted(found.items()))

    def _search_of(self, finder: str) -> Search:
        if finder == "lr_find":
            return Search(self._rate_options or RATE_DEFAULTS, self._updates_rate)
        return Search(self._sizing or SIZE_DEFAULTS)


def wrapping(base_finetuning: type) -> Callable[[Class], Class]:
    """Declare the class that `strategy` may have in one of Lightning's namespaces. A YAML parser builds only those."""

    def declare(cls: Any) -> Any:
        def __init__(self: FinetuningBase, *args: Any, **kwargs: Any) -> None:
            FinetuningBase.__init__(self, *args, **kwargs)

        cls.__init__ = shown_as(FinetuningBase.__init__, __init__, {"strategy": base_finetuning | str | list | tuple})
        return cls

    return declare


def _forwarder(hook: str) -> Any:
    def forward(self: FinetuningBase, trainer: AnyTrainer, *args: Any, **kwargs: Any) -> None:
        self._forward(hook, trainer, *args, **kwargs)

    return forward


for _hook in vars(pytorch_lightning.Callback):
    if (_hook.startswith("on_") or _hook == "teardown") and _hook not in vars(Unfreezing):
        setattr(FinetuningBase, _hook, _forwarder(_hook))


def _options(cls: type[OwnOptions], given: object, name: str) -> OwnOptions | None:
    if given is False or given is None:
        return None
    return cls.of({} if given is True else given, name)
