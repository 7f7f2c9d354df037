"""A folder of numbered snapshots of one run."""

import re
from collections.abc import Collection

import attrs

from snapshot.adapter.ranks import Ranks
from snapshot.blobs import reading
from snapshot.errors import StorageError, warn
from snapshot.storage.folder import Folder
from snapshot.storage.payload import keep_nearby
from snapshot.trainer.archive import read_archive
from snapshot.trainer.record import Snapshot, contents_of

_NAME = re.compile(r"autoresume-([0-9]{6,18})")


@attrs.define
class Series:
    folder: Folder
    damaged: list[int] = attrs.Factory(list)  # those that `newest` has passed over

    def numbers(self, *, committed: bool) -> list[int]:
        """From the newest down. A write that was killed has a number, and is not committed."""
        with self.folder.errors("list"):
            found = sorted((int(each[1]) for each in map(_NAME.fullmatch, self.folder.names()) if each), reverse=True)
            return [number for number in found if not committed or self.at(number).has_manifest()]

    def at(self, number: int) -> Folder:
        return self.folder.below(f"autoresume-{number:06d}")

    def newest(self, ranks: Ranks, rank: int | None = None, world_size: int | None = None) -> Snapshot | None:
        """The newest of which every rank finds its part whole, digests included."""
        with ranks.together(StorageError):
            numbers = self.numbers(committed=True)
        for number in ranks.gather(numbers)[0]:
            try:
                with ranks.together(StorageError), self.folder.errors("read"), reading() as reader:
                    snapshot = read_archive(self.at(number), rank, world_size)
                    keep_nearby(contents_of(snapshot).blobs)
                    reader.verify(contents_of(snapshot).blobs)
            except StorageError as error:
                self.damaged.append(number)
                warn(f"The snapshot at {self.at(number).url} is damaged, and is passed over. {error}")
            else:
                return snapshot
        return None

    def prune(self, keep: int) -> None:
        """Only while nothing is being written."""
        kept = [number for number in self.numbers(committed=True) if number not in self.damaged][:keep]
        self._clear(but=kept)

    def clear_leftovers(self) -> None:
        self._clear(but=self.numbers(committed=True))

    def _clear(self, but: Collection[int]) -> None:
        for number in set(self.numbers(committed=False)).difference(but):
            with self.at(number).errors("discard"):
                self.at(number).clear()
