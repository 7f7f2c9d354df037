"""How many workers the machine has room for."""

import collections
import socket

import attrs

from finders.num_workers.search import Limit
from finders.trial import host
from finders.trial.memory import in_units

_SHARED_SHARE = 0.8  # of the free shared memory: batches differ in size, and validation's come through it too
_ANY = 1e9  # stands for no limit
_IN_USE = 2  # batches in shared memory beside those that are loaded ahead: the step's, and the one before


@attrs.frozen
class Cpus:
    """What one rank may run on."""

    machine: str = attrs.Factory(socket.gethostname)
    numbers: set[int] = attrs.Factory(host.usable_cpus)
    quotas: dict[str, float] = attrs.Factory(host.cpu_quotas)


def cpus_for_each(ranks: list[Cpus]) -> float:
    """Return the fewest CPUs that any rank has. Ranks that share a CPU, or a control group, divide it."""
    users = collections.Counter((rank.machine, each) for rank in ranks for each in (*rank.numbers, *rank.quotas))
    by_affinity = [sum(1 / users[rank.machine, number] for number in rank.numbers) for rank in ranks]
    by_quota = [quota / users[rank.machine, group] for rank in ranks for group, quota in rank.quotas.items()]
    return round(min(by_affinity + by_quota), 6)


def cpu_limit(cpus: float, ranks: int, loaders: int) -> Limit:
    who = "each rank" if ranks > 1 else "the process"
    shared = f" for {loaders} loaders" if loaders > 1 else ""
    why = (
        f"{who} may use {cpus:.3g} CPU{'s' * (cpus != 1)}{shared}. If the loader waits on a disk or a network, "
        "allow more with `max_workers=`"
    )
    return Limit(max(1, int(cpus / loaders)), "cpus", why)


def memory_limit(room: float, for_each: float) -> Limit:
    why = f"each worker takes {in_units(for_each)} of memory, and there is room for {in_units(max(0, room))}"
    return Limit(max(0, int(min(room / max(1, for_each), _ANY))), "memory", why)


def shared_memory_limit(free: float, batch: int, ahead: int) -> Limit:
    """Return the most workers whose batches fit in shared memory, if each loads `ahead` batches in advance."""
    batches = min(_SHARED_SHARE * free / max(1, batch), _ANY)
    why = (
        f"each worker keeps {ahead} batches of {in_units(batch)} in shared memory, of which {in_units(free)} is free. "
        "Enlarge /dev/shm, as with Docker's --shm-size"
    )
    return Limit(max(0, int((batches - _IN_USE) / ahead)), "shared_memory", why)
