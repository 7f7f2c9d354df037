"""The Trainer's own settings and flags."""

from types import SimpleNamespace
from typing import Any

import attrs

from snapshot.adapter.job import Job
from snapshot.adapter.moments import Moment
from snapshot.adapter.settings import SETTINGS
from snapshot.objects.nodes import Value
from snapshot.trainer.kinds.state import State, part

# Callbacks change these as a run goes on. The rest, such as the length of the run, is for a new Trainer to say.
_PART_OF_THE_RUN = ("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


@attrs.frozen
class TrainerState(State):
    name = "trainer"
    settings: Value = part("trainer")
    should_stop: Value = part("trainer.should_stop")

    @staticmethod
    def capture(job: Job, moment: Moment) -> dict[str, Any]:
        settings = {name: setting.read(job.trainer) for name, setting in SETTINGS.items() if not setting.is_list}
        return {"settings": SimpleNamespace(**settings), "should_stop": bool(job.trainer.should_stop)}

    @staticmethod
    def restore(job: Job, values: dict[str, Any]) -> None:
        if "settings" in values:
            for name in _PART_OF_THE_RUN:
                SETTINGS[name].write(job.trainer, getattr(values["settings"], name))
        job.trainer.should_stop = values.get("should_stop", False)
