"""The errors of the finders."""

from snapshot import Error, UsageError


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class UnknownArgument(UsageError, TypeError):
    """Python raises TypeError for this."""


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""
