"""What every kind of state has in common.

A new kind is listed in `KINDS`, and is a field of `Snapshot` in `trainer/record.py`. Raise `VERSION` in
`storage/manifest.py`, and have `trainer/archive.py` do without the record in older files. Searches then restore it too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import attrs

from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.usage import UsageError
from snapshot.objects.nodes import Value
from snapshot.objects.plain import PlainValues


def part(
    label: str, *, in_place: bool = False, in_fit: bool = False, compared: bool = True, whole: bool = False
) -> Any:
    """A field of a record. It holds a JSON literal, or the number of a node in the snapshot's graph.

    Args:
        label: How paths into it begin.
        in_place: In another process, look for its live objects by path and write into them. Otherwise it is plain
            data, which is rebuilt and handed to `restore`.
        in_fit: It is restored only by the fit that continues from the snapshot, and is None outside a fit.
        compared: `diff` looks at it.
        whole: Its tensors are copied however large they are.
    """
    metadata = {"label": label, "in_place": in_place, "in_fit": in_fit, "compared": compared, "whole": whole}
    return attrs.field(default=None, metadata=metadata)


def exported(label: str) -> Any:
    """A field that is only read, never restored. It holds what the user's own `state_dict` gave, or why that failed."""
    return attrs.field(default=None, repr=False, metadata={"label": label, "whole": True, "exported": True})


def own_state_dict(state_dict: Callable[[], object]) -> object:
    """Call the user's `state_dict`. An error is returned as text: only readers need it, so the capture goes on."""
    try:
        return state_dict()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


class _Readable:
    __slots__ = ("_values",)
    _values: Callable[[], AbstractContextManager[PlainValues]]  # the Snapshot that the record is in sets it


@attrs.frozen
class State(_Readable):
    """One kind of state. In the process that captured it, the undo log restores it without calling `restore`."""

    name: ClassVar[str]

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        """The live values, by field. The walk copies what they hold."""
        raise NotImplementedError

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        """Hand the Trainer what writing in place could not: values that were rebuilt. A field may be left out."""

    @staticmethod
    def export(job: Job) -> dict[str, object]:
        """The values of its `exported` fields. Only a Snapshot asks for them, and a Savepoint does not."""
        return {}

    def _read(self, value: Value, what: str) -> Any:
        if isinstance(value, str):
            raise UsageError(
                f"The `state_dict` of {what} failed at the capture, with {value}. Restore the snapshot instead."
            )
        with self._values() as values:
            return values.of(value)

    def parts(self) -> list[tuple[Any, Value]]:
        """The fields that are restored and compared."""
        return [(field, value) for field, value in self.fields() if "exported" not in field.metadata]

    def fields(self) -> list[tuple[Any, Value]]:
        return [(field, getattr(self, field.name)) for field in attrs.fields(type(self))]
