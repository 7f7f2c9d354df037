"""What the walk needs to know of Lightning's classes."""

from snapshot.adapter.names import lightning_bases
from snapshot.objects.shapes import Policy, Rules

# These stand for processes, signals, devices and files, which no restore can rewind.
_MACHINERY = frozenset({"Profiler", "_Launcher", "ClusterEnvironment", "_SignalConnector", "CheckpointIO"})

# Links to the running Trainer, and caches keyed by `id`. Lightning sets them again in any other process.
_PROCESS_LOCAL = {
    "LightningModule": (
        *("_trainer", "_current_fx_name", "_metric_attributes", "_compiler_ctx"),
        *("_device", "_device_mesh", "_fabric", "_fabric_optimizers"),
    ),
    "LightningDataModule": ("trainer",),
    "Callback": ("log", "log_dict"),
    "ModelCheckpoint": ("dirpath", "_fs", "_last_time_checked"),  # where to write is for each Trainer to say
}


class LightningRules(Rules):
    def is_outside(self, cls: type) -> bool:
        return not _MACHINERY.isdisjoint(lightning_bases(cls)) or super().is_outside(cls)

    def policy(self, cls: type) -> Policy | None:
        bases = lightning_bases(cls)
        if "Logger" in bases:
            return Policy.SHALLOW
        if "LightningDataModule" in bases:
            return Policy.DATA
        return Policy.PLAIN if bases & {"Callback", "Trainer", "_Loop"} else super().policy(cls)

    def process_local(self, cls: type) -> set[str]:
        own = {name for base in lightning_bases(cls) for name in _PROCESS_LOCAL.get(base, ())}
        return own | super().process_local(cls)


LIGHTNING_RULES = LightningRules()
