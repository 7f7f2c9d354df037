"""The errors of the finders, and where they say what they do."""

import logging

from snapshot import Error, UsageError
from snapshot.interface import Trainer, namespace_of


class SearchError(Error, RuntimeError):
    """The trials ran, and show that there is no answer. All state is back."""


class UnknownArgument(UsageError, TypeError):
    """Python raises TypeError for this."""


class MissingSetting(UsageError, AttributeError):
    """There is no attribute to put an answer in. Lightning raises AttributeError for this."""


def logger_for(trainer: Trainer) -> logging.Logger:
    """Below Lightning's own, so that whoever silences or redirects Lightning does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")
