"""What every kind of state has in common."""

from typing import Any, ClassVar

import attrs

from snapshot._lightning.moments import Moment
from snapshot.graph.nodes import Value
from snapshot.job import Job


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


@attrs.frozen
class State:
    """One kind of state. In the process that captured it, the undo log restores it without calling `restore`."""

    name: ClassVar[str]

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        """The live values, by field. The walk copies what they hold."""
        raise NotImplementedError

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        """Hand the Trainer what writing in place could not: values that were rebuilt. A field may be left out."""

    def parts(self) -> list[tuple[Any, Value]]:
        return [(field, getattr(self, field.name)) for field in attrs.fields(type(self))]
