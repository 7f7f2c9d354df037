"""The loaders of a fit that is under way. A whole trial goes on from them, as new ones would give other batches."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.utils.data import DataLoader

from snapshot.interface import Loader, Stage, has_workers_running, look_at
from snapshot.live.loaders import altered, drawing_again, first_draws, uses_its_first_iterator
from snapshot.live.run_state import Request


class LiveLoaders:
    """It is made before the live loops are set aside.

    Attributes:
        has_drawn: Whether the next epoch has its iterator already. A trial then builds one from the same draws.
        lent: The loaders that whole trials get copies of. Each rewind must cover them.
        are_matched: Whether a whole trial gets the very batches that the fit will.
    """

    def __init__(self, request: Request) -> None:
        self._trainer = trainer = request.trainer
        is_in_a_fit = request.position.method == "fit"
        self.has_drawn = is_in_a_fit and uses_its_first_iterator(trainer, request.position)
        self._draws = first_draws(trainer)
        names = () if not is_in_a_fit else ("val",) if self.has_drawn else ("train", "val")
        built = {name: loaders for name in names if (loaders := Stage(trainer, name).loaders)}
        self._loops = {name: Stage(trainer, name).loop for name in built if all(map(self._can_lend, built[name]))}
        self.lent = [each for name in self._loops for each in built[name]]
        self.are_matched = len(self._loops) == len(built) and not any(map(has_workers_running, self.lent))
        if self.has_drawn and self._draws is None:  # workers have their first batches already
            self.are_matched &= not any(
                getattr(each, "num_workers", 0) for each in Stage(trainer, "train").loaders or ()
            )

    def lend(self) -> bool:
        """Give them to a trial's loops. Return whether it must start the training iterator."""
        for name, loop in self._loops.items():
            Stage(self._trainer, name).take_over(loop, altered)
        return "train" in self._loops

    @contextmanager
    def building_the_first(self, *, as_the_fit: bool) -> Iterator[None]:
        Stage(self._trainer, "train").drop()  # `configure_optimizers` may have had them built
        with drawing_again(self._trainer, self._draws if as_the_fit else None):
            yield

    def _can_lend(self, loader: Loader) -> bool:
        """A copy of another kind may share an iterator with the original."""
        is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        return is_plain and not look_at(self._trainer, loader).out_of_reach()
