"""The errors of the finders."""

from snapshot import Error, UsageError


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class UnknownArgument(UsageError, TypeError):
    """A callback was given an argument that it lacks. It is also the TypeError that Python would raise."""
