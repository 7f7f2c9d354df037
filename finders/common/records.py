"""The base of the records that users' snapshots and pickles hold."""

from typing import TYPE_CHECKING

import attrs


class Stored:
    """A record that, if it was stored before a field existed, has that field's default."""

    __slots__ = ()

    if not TYPE_CHECKING:  # or any misspelt attribute would pass

        def __getattr__(self, name: str) -> object:
            field = attrs.fields_dict(type(self)).get(name)
            if field is None or field.default is attrs.NOTHING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return field.default
