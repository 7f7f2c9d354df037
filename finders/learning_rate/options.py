"""The arguments of a learning-rate search, and the attribute that they name."""

from typing import Any

import attrs

from finders.common.options import Options, checked, positive
from finders.learning_rate.result import Rule
from finders.learning_rate.rules import RULES
from snapshot import UsageError
from snapshot.interface import one_of, whole
from snapshot.live.attribute import Attribute
from snapshot.live.rates import USUAL_NAMES
from snapshot.live.request import Request

SPACINGS = ("exponential", "linear")
_ALIASES = {"minimum/10": "minimum", "steep": "steepest"}


def _rule(rule: Any) -> Any:
    return rule if callable(rule) else one_of("rule", _ALIASES.get(str(rule), rule), ("trials", *RULES))


@attrs.frozen(kw_only=True)
class RateOptions(Options):
    """The arguments of a search, checked."""

    min_lr: float | None = checked(positive, "min_lr", None)
    max_lr: float | None = checked(positive, "max_lr", None)
    num_training: int = checked(whole, "num_training", 100, 1)
    mode: str = checked(one_of, "mode", "exponential", SPACINGS)
    early_stop_threshold: float | None = checked(positive, "early_stop_threshold", 4.0)
    attr_name: str = ""
    rule: str | Rule = attrs.field(default="trials", converter=_rule)
    optimizer: int | None = checked(whole, "optimizer", None, 0)
    monitor: str | None = None
    maximize: bool = False

    def __attrs_post_init__(self) -> None:
        if self.min_lr is not None and self.max_lr is not None and self.min_lr >= self.max_lr:
            raise UsageError(
                f"min_lr={self.min_lr!r} is not below max_lr={self.max_lr!r}. Swap them, or leave one out."
            )
        if not isinstance(self.maximize, bool) or (self.maximize and self.monitor is None):
            raise UsageError(
                f"maximize={self.maximize!r} cannot be used. Give True together with `monitor=`, the name of a score."
            )
        if self.monitor is not None and self.rule != "trials":
            raise UsageError(
                f"monitor={self.monitor!r} judges trials, and this rule reads the sweep. Use rule='trials'."
            )


RATE_DEFAULTS = RateOptions()


def rate_attribute(request: Request, name: str | None) -> Attribute | None:
    """Return the attribute that holds the rate: `name`, which must exist, or else the first usual one that does."""
    candidates = [Attribute(each, request.model, request.datamodule) for each in ([name] if name else USUAL_NAMES)]
    found = next((attribute for attribute in candidates if attribute.exists), None)
    if name and found is None:
        raise candidates[0].missing("attr_name")
    return found
