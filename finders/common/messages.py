"""Where the finders say what they do."""

import logging

from snapshot.interface import Trainer, namespace_of


def logger_for(trainer: Trainer) -> logging.Logger:
    """Below Lightning's own, so that whoever silences or redirects Lightning does the same to this."""
    return logging.getLogger(f"{namespace_of(trainer)}.snaptune")
