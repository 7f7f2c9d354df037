"""What a joint search can change safely, and why it leaves the rest."""

from typing import TYPE_CHECKING

import attrs

from finders.options import Call
from finders.settings import Numbers, rate_holder, size_holder
from finders.trial.session import Session
from snapshot import UsageError
from snapshot.interface import is_a, listing
from snapshot.live.attribute import numbers_held
from snapshot.live.constructors import used_up
from snapshot.live.rate_change import ready_made_optimizers
from snapshot.live.request import Request
from snapshot.live.resizing import resized_sources
from snapshot.live.run_state import settings_of

if TYPE_CHECKING:
    from finders.batch_size.find import SizeOptions
    from finders.learning_rate.find import RateOptions


@attrs.frozen
class Reach:
    """Made before the search, where `setup` has not added attributes that an answer could not be written to."""

    _call: Call
    _held: Numbers
    _rate_name: str | None  # as it was named, or else the usual one
    _size_name: str
    _finds_rate: bool  # by its effect
    _finds_size: bool
    _is_ready_made: bool  # the optimizer, so that it follows no attribute

    @classmethod
    def of(cls, request: Request, options: "SizeOptions", rates: "RateOptions", call: Call) -> "Reach":
        if 0 in (settings_of(request.trainer)[name] for name in ("max_epochs", "max_steps")):
            raise UsageError("The run has no steps, so there is nothing to tune. Raise `max_epochs` or `max_steps`.")
        held = numbers_held(request.model, request.datamodule)
        held = {path: value for path, value in held.items() if call.within is None or path in call.within}
        attribute, size_name = rates.attribute(request), options.batch_arg_name
        finds_rate, finds_size = call.is_bare and not rates.attr_name, call.is_bare and size_name == "batch_size"
        is_ready_made = finds_rate and bool(ready_made_optimizers(request).optimizers)
        return cls(call, held, attribute.name if attribute else None, size_name, finds_rate, finds_size, is_ready_made)

    def rate(self, session: Session) -> tuple[str | None, str]:
        """The attribute that holds the rate, if any does, and why the rate stays, if it must."""
        is_tuned_next = session.request.live.method == "fit" and any(
            is_a(each, "LearningRateFinder", "Finetuning") for each in session.trainer.callbacks
        )
        if self._call.applies and not (self._call.applies_rate or is_tuned_next):
            return self._rate_name, "this call applies only the size"
        if not self._finds_rate or (self._rate_name and not self._held.get(self._rate_name, True)):
            return self._rate_name, ""
        name = rate_holder(session, self._held) or (self._rate_name if self._is_ready_made else None)
        return name, _why_fixed(session, name) if name else ""

    def size(self, session: Session) -> tuple[str | None, str]:
        """The attribute for the size, or None if the loaders cannot be resized, and why the size stays, if it must."""
        request, name = session.request, self._size_name
        if request.has_ready_made_loaders:
            if not _can_be_resized(request):
                return None, "the loader that was passed has no batch size that can be changed"
            is_left_behind = self._call.applies_rate and request.moment.method is None
            return name, "the loader was passed in, and `fit` will use it as it is" if is_left_behind else ""
        if not self._finds_size or (session.attribute(name).exists and not self._held.get(name)):
            return name, ""
        if (found := size_holder(session, self._held)) is None:
            return None, "the loader takes it from no attribute"
        why = _why_fixed(session, found)
        return None if why else found, why


def _why_fixed(session: Session, name: str) -> str:
    session.rewind()
    if session.attribute(name).read_only_on:
        return f"`{name}` is read-only"
    if paths := used_up(session.attribute(name)):
        return f"`__init__` has worked out {listing(paths)} from `{name}`. To have it tuned, do that in `setup`"
    return ""


def _can_be_resized(request: Request) -> bool:
    try:
        resized_sources(request.sources, 1)
    except UsageError:
        return False
    return True
