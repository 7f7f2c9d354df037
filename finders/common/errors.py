"""The errors of the finders, and where they say what they do."""

import logging

from snapshot import Error, UsageError
from snapshot.interface import Trainer, namespace_of


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class UnknownArgument(UsageError, TypeError):
    """A callback was given an argument that it lacks. It is also the TypeError that Python would raise."""


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""


def logger_for(trainer: Trainer) -> logging.Logger:
    """snaptune's logger. It is below Lightning's, so that silencing or redirecting that does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")
