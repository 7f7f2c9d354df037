"""Assignment to a Trainer's settings, many of which are read-only in Lightning and none of which it checks."""

import functools
from typing import Any, cast

from snapshot.adapter.annotations import Trainer
from snapshot.adapter.flags import home_of
from snapshot.adapter.settings import AS_CALLBACKS, FIXED, SETTINGS, Setting, checked_settings


class Assignable:
    """A base, before Lightning's Trainer, with a property for each setting. Set `_is_built` after its constructor."""

    _is_built = False

    def __setattr__(self, name: str, value: object) -> None:
        if name in (*FIXED, *AS_CALLBACKS) and self._is_built:
            checked_settings(cast(Trainer, self), {name: value})  # which refuses these
        super().__setattr__(name, value)


def _assign(setting: Setting, trainer: Any, value: object) -> None:
    if trainer._is_built:
        setting.write(trainer, checked_settings(trainer, {setting.name: value})[setting.name])
    else:
        home, key = home_of(trainer, setting.name)
        home[key] = value


for _setting in SETTINGS.values():
    setattr(Assignable, _setting.name, property(_setting.read, functools.partial(_assign, _setting)))
