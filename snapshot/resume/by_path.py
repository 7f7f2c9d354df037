"""Restore into other objects than those that were captured, in this process or another, by finding them by path."""

import re
from typing import Any

import torch
from torch.utils.data import DataLoader

from snapshot.adapter.classes import LIGHTNING_RULES, LightningModule, module_for
from snapshot.adapter.distributed import reshard, spawns
from snapshot.adapter.hooks import HookPosition
from snapshot.adapter.iterators import is_stateful
from snapshot.adapter.job import Job, global_rngs, own_device
from snapshot.adapter.usage import UsageError
from snapshot.blobs import reading
from snapshot.errors import listing, warn
from snapshot.objects.match import CPU, Devices, Match
from snapshot.objects.nodes import Ref, Value, node_at
from snapshot.objects.plain import modules_in, registered
from snapshot.objects.rng import host_rngs
from snapshot.objects.shapes import read_attributes
from snapshot.objects.transfer import Transfer
from snapshot.objects.undo import plain_torch
from snapshot.objects.withheld import filled_in, is_mark
from snapshot.storage import keep_nearby
from snapshot.trainer.record import Snapshot, contents_of, paths_in, states_of
from snapshot.trainer.secrets import texts_left_out
from snapshot.trainer.state import State

_LIBRARIES = {"facades", "finders", "lightning", "pytorch_lightning", "snapshot", "torch", "torchmetrics"}
_POSITION = re.compile(r"\[\d+\]")


class Plan:
    """What a restore by path will do. Making one checks everything and changes nothing.

    `stage` is "outside" for a snapshot that no fit continues, and otherwise "before" that fit or "inside" it.
    `by_stored_name` are the callbacks that go by other names in the snapshot.
    """

    def __init__(self, snapshot: Snapshot, job: Job, stage: str, by_stored_name: dict[str, Any] | None = None) -> None:
        self._snapshot, self._job, self._stage, self._by_stored_name = snapshot, job, stage, by_stored_name
        contents = contents_of(snapshot)
        self._nodes = contents.nodes
        streams = node_at(self._nodes, snapshot.random.generators, "dict").as_dict()
        self._streams = {str(name): value for name, value in streams.items()}
        self.devices = Devices() if stage == "before" else self._devices()
        self._match = Match(self._nodes, LIGHTNING_RULES, self.devices)
        self._match.follows_devices = stage == "inside"
        self._remade = self._strings_made_again()
        self._match.found |= self._remade
        self._parts: dict[State, dict[str, Value]] = {}
        reshard(job.model)
        with plain_torch(), contents.folder.errors("read"), reading() as reader:
            is_built = check_parameters(snapshot, job, may_set_up=stage == "before")
            states = [state for state in states_of(snapshot) if is_built or state.name in ("loops", "random")]
            roots = [root for state in states for root in self._pair(state)]
            self._match.settle_withheld()
            self._transfer = Transfer(self._match, roots, _packages(job))
            keep_nearby(contents.blobs)
            reader.verify(contents.blobs)
            self._transfer.prepare(reader)

    def carry_out(self) -> dict[str, dict[str, Any]]:
        """Write into the live objects. Return the values of the fields that were restored, by kind."""
        with plain_torch(), contents_of(self._snapshot).folder.errors("restore"), reading() as reader:
            self._transfer.write(reader)
        return {
            state.name: {name: self._transfer.get(value) for name, value in parts.items()}
            for state, parts in self._parts.items()
        }

    def warn_of_missing(self, but: frozenset[str] = frozenset()) -> frozenset[str]:
        """Name, in one warning, what the snapshot does not hold. Return the names."""
        missing = [name for name in self._missing() if name not in but]
        has_script = self._by_stored_name is not None  # it is a restart, at which what is new belongs to the script
        missing += self._added() if self._stage != "before" and not has_script else []
        if missing:
            warn(
                f"The snapshot at {self._snapshot.url} does not hold these, as they are large or secret, cannot be "
                f"built here or did not exist, so they stay as they are: {listing(missing, 30)}. Make sure that your "
                "code sets them up. Large state is stored if it is in a buffer, or in an object with a `state_dict`."
            )
        self._warn_of_move()
        return frozenset(missing)

    def _strings_made_again(self) -> dict[int, str | bytes]:
        arguments = texts_left_out(self._job.model, self._job.datamodule)
        texts = {index: filled_in(node, arguments) for index, node in enumerate(self._nodes) if is_mark(node)}
        return {index: text for index, text in texts.items() if text is not None}

    def _missing(self) -> list[str]:
        indices = [index for index in self._transfer.reached if self._is_missing(index) and not self._is_here(index)]
        paths = paths_in(self._snapshot) if indices else {}
        keys = ((key, path) for index, path in paths.items() for key in self._nodes[index].keys or ())
        paths = {key.index: f"{path}.keys()" for key, path in keys if isinstance(key, Ref)} | paths
        # A new object that would lack a part is left out whole, and it is the whole that the user will miss.
        dropped = self._transfer.lost - self._transfer.unbuildable if self._stage != "before" else set()
        wholes = sorted(paths[index] for index in dropped if index in paths)
        streams = self._streams_with_own_state()
        passing = tuple(path for index, path in paths.items() if self._is_empty_cache(index) or index in streams)
        names: dict[str, str] = {}  # by the path without its positions, so that a list's items are named once
        for index in filter(paths.__contains__, indices):
            path, is_found = paths[index], index in self._match.found
            if path.startswith(("loops", "data.place", *passing)):  # a hook's arguments are of passing use
                continue
            if is_found and path.startswith(("optimizers", "schedulers", "scaler")):  # they have just been made again
                continue
            if is_found and _POSITION.search(path) and self._is_sealed(index):  # as the molecules of a data set are
                continue
            whole = next((each for each in wholes if path.startswith((f"{each}.", f"{each}["))), None)
            if whole is None:
                names.setdefault(_POSITION.sub("", path), path)
            else:
                names.setdefault(_POSITION.sub("", whole), f"all of {whole} (for {path})")
        return list(names.values())

    def _streams_with_own_state(self) -> set[int]:
        """The nodes of the loaders that have a `state_dict`, and of their streams. They need nothing else stored."""
        found = self._match.found
        loaders = [each for each in found.values() if isinstance(each, DataLoader) and is_stateful(each)]
        own = {id(part) for each in loaders for part in (each, each.dataset) if is_stateful(each.dataset)}
        return {index for index, each in found.items() if id(each) in own}

    def _is_here(self, index: int) -> bool:
        """Whether the live object is the very one that was captured."""
        live = contents_of(self._snapshot).live
        is_same = live is not None and self._match.found.get(index, self) is live.numbering.objects[index]
        return is_same and "checksum" not in self._nodes[index].detail

    def _is_empty_cache(self, index: int) -> bool:
        """Whether this is a list with a None for each sample, which a data set fills as they are asked for."""
        node, live = self._nodes[index], self._match.found.get(index)
        if node.kind != "list" or not live or len(live) != len(node.items or ()):
            return False
        return all(each is None for each in live)

    def _is_sealed(self, index: int) -> bool:
        """Whether this is an extension's object, whose insides were out of reach for the capture too."""
        live = self._match.found[index]
        return self._match.shape(type(live)).kind == "opaque" and not callable(live)

    def _devices(self) -> Devices:
        roots = (value for name, value in self._streams.items() if ":" not in name)
        devices = [torch.device(node_at(self._nodes, value, "generator").detail["device"]) for value in roots]
        tensors = {index: node.detail for index, node in enumerate(self._nodes) if node.kind == "tensor"}
        # Where the snapshot does not say which device it was, its parameters do.
        devices += [each["values"].device for each in tensors.values() if each["parameter"]]
        stored = next((device for device in devices if device.type not in ("cpu", "meta")), CPU)
        live = own_device(self._job.trainer)
        paths = paths_in(self._snapshot) if stored == CPU != live else {}
        held = (index for index in tensors if paths.get(index, "").startswith(("model", "callbacks")))
        return Devices(stored, live, frozenset(tensors[index]["values"] for index in held), uses_accelerators=True)

    def _warn_of_move(self) -> None:
        stored, now = self.devices.stored.type, self.devices.live.type
        if stored == now or spawns(self._job.trainer):
            return
        followers = self.devices.followers
        moved = [index for index in self._transfer.new if self._nodes[index].detail.get("values") in followers]
        paths = paths_in(self._snapshot)
        names = listing([paths[index] for index in moved])
        guess = (
            f" A run on the CPU does not show which tensors belong on the host, so these have gone to {now}: {names}. "
            "If one should not have, call `.cpu()` where your code reads it."
        )
        warn(
            f"The snapshot at {self._snapshot.url} was taken on {stored}, and this run is on {now}. A random "
            f"stream cannot carry over, so dropout and other draws on the device will differ.{guess if moved else ''}"
        )

    def _added(self) -> list[str]:
        """The attributes of the user's own objects that the captured ones lacked. Newer code may need them."""
        packages, found = _packages(self._job) - _LIBRARIES | {"types", "argparse"}, []
        for index in self._transfer.reached:
            node, obj = self._nodes[index], self._match.found.get(index)
            if node.kind == "object" and obj is not None and type(obj).__module__.partition(".")[0] in packages:
                known = node.attributes.keys() | LIGHTNING_RULES.process_local(type(obj))
                own = read_attributes(obj, self._match.shape(type(obj))).items()
                found += [
                    (index, name) for name, each in own if name not in known and name[0] != "_" and not callable(each)
                ]
        paths = paths_in(self._snapshot) if found else {}
        return [f"{paths.get(index)}.{name}" for index, name in found]

    def _is_missing(self, index: int) -> bool:
        node, found = self._nodes[index], index in self._match.found
        if is_mark(node):
            return self._stage != "before" and not (index in self._remade or self._match.is_as_stored(index))
        is_checked_later = "checksum" in node.detail or "hooks" in node.detail
        if self._stage == "before" and (is_checked_later or not found):
            return node.kind == "reference" and len(node.detail) == 1  # the fit's set-up may yet make the others
        if node.kind in ("reference", "code") and (found or index in self._transfer.unbuildable):
            return not self._match.is_as_stored(index) and (found or index not in self._transfer.spare)
        if node.kind == "tensor" and found:
            hooked = self._match.found[index]._backward_hooks or self._match.found[index]._post_accumulate_grad_hooks
            return bool(node.detail["hooks"]) and not hooked
        return index in self._transfer.unbuildable

    def _pair(self, state: State) -> list[Value]:
        self._parts[state] = {}
        if state.name == "random":  # a stream that this process lacks is not built
            here = host_rngs() if self._stage == "before" else global_rngs(self._job.trainer)
            for name in (name for name in self._streams if name in here):
                self._match.pair(self._streams[name], here[name])
            return [
                each for each in self._streams.values() if isinstance(each, Ref) and each.index in self._match.found
            ]
        live = state.capture(self._job, HookPosition("fit") if self._stage == "inside" else HookPosition())
        roots = []
        for field, value in state.parts():
            later = field.metadata["in_fit"] or (state.name == "optimizers" and self._stage == "before")
            if later and self._stage != "inside":
                continue
            if field.metadata["in_place"]:
                if value is None or live.get(field.name) is None:
                    continue
                if field.name == "callbacks":  # one that this Trainer lacks is not added to it
                    roots += self._pair_callbacks(value, live[field.name] | (self._by_stored_name or {}))
                    continue
                self._match.pair(value, live[field.name])
            self._parts[state][field.name] = value
            roots.append(value)
        return roots

    def _pair_callbacks(self, stored: Value, live: dict[Any, Any]) -> list[Value]:
        by_name = node_at(self._nodes, stored, "dict").as_dict()
        pairs = [(value, live[name]) for name, value in by_name.items() if live.get(name) is not None]
        for value, callback in pairs:
            self._match.pair(value, callback)
        return [value for value, _ in pairs]


def rebuild(snapshot: Snapshot, job: Job, *values: Value) -> list[Any]:
    """New objects for some of a snapshot's plain data. What cannot be built is None."""
    contents = contents_of(snapshot)
    with plain_torch(), contents.folder.errors("read"), reading() as reader:
        transfer = Transfer(Match(contents.nodes, LIGHTNING_RULES), values, _packages(job))
        transfer.prepare(reader)
        transfer.write(reader)
    return [None if transfer.is_lost(value) else transfer.get(value) for value in values]


def _packages(job: Job) -> set[str]:
    optimizers = (each for each in job.trainer.optimizers if not type(each).__module__.startswith("torch."))
    owners = (job.model, job.datamodule, *job.trainer.callbacks, *optimizers)
    return {type(owner).__module__.partition(".")[0] for owner in owners if owner is not None} | {"__main__"}


def check_parameters(snapshot: Snapshot, job: Job, *, may_set_up: bool) -> bool:
    """Raise for a model of another shape. Return False if the fit's set-up is yet to run, and may mend that."""
    model = job.model
    if model is None or snapshot.model.module is None:
        return True
    stored = _stored_parameters(snapshot, model)
    faults = []
    for name, live in _parameters(model).items():
        if name not in stored:
            faults.append(f"{name} is not in the snapshot")
        elif stored[name].layout == "lazy" or torch.nn.parameter.is_lazy(live):
            continue
        elif list(live.shape) != list(stored[name].shape):
            faults.append(f"{name} has shape {list(live.shape)} instead of {list(stored[name].shape)}")
    if faults and not (may_set_up and _sets_up(model)):
        raise UsageError(
            f"{type(model).__name__} has another shape than the model in the snapshot at {snapshot.url}: "
            f"{listing(faults, 5)}. Build the model as it was, or start afresh with another `url`."
        )
    return not faults


def warn_of_added_layers(snapshot: Snapshot, job: Job) -> None:
    """Name the parameters that only the snapshot has. The run may have built them, or the script dropped them."""
    model = job.model
    if model is None or snapshot.model.module is None or _sets_up(model):
        return
    live = _parameters(model)
    absent = [name for name in _stored_parameters(snapshot, model) if name not in live]
    if absent:
        warn(
            f"{type(model).__name__} gets these parameters from the snapshot at {snapshot.url}, as it lacks them: "
            f"{listing(absent, 5)}. That is right if the run has built them. If you have removed them, start afresh."
        )


def _parameters(model: LightningModule) -> dict[str, Any]:
    return dict(torch.nn.Module.named_parameters(model, remove_duplicate=False))


def _sets_up(model: LightningModule) -> bool:
    is_overridden = module_for(model, "utilities.model_helpers").is_overridden
    return any(is_overridden(hook, model) for hook in ("setup", "configure_model"))


def _stored_parameters(snapshot: Snapshot, model: LightningModule) -> dict[str, Any]:
    nodes = contents_of(snapshot).nodes
    found: dict[str, Any] = {}
    for prefix, module in modules_in(nodes, snapshot.model.module):
        held = registered(nodes, module, "_parameters", "tensor")
        found |= {f"{prefix}{name}": nodes[item.index].detail["values"] for name, item in held.items()}
        if module.items is not None:  # a scripted module, whose tensors are stored in their order
            tensors = [node_at(nodes, item, "tensor").detail for item in module.items]
            named = zip(model.get_submodule(prefix.rstrip(".")).state_dict(), tensors, strict=False)
            found |= {prefix + name: detail["values"] for name, detail in named if detail["parameter"]}
    return found
