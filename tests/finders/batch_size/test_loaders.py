import pytest
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

import snapshot
from finders import with_batch_size


class Tagged(DataLoader):
    def __init__(self, tag):
        super().__init__(range(10), 2, drop_last=True, collate_fn=sum)
        self.tag = tag


def test_the_copy_keeps_everything_but_the_size():
    loader = Tagged("mine")
    resized = with_batch_size(loader, 4)
    assert (type(resized), resized.tag, resized.batch_size, list(resized)) == (Tagged, "mine", 4, [6, 22])
    assert (loader.batch_size, len(loader)) == (2, 5)


def test_a_batch_sampler_of_the_users_own():
    loader = DataLoader(range(10), batch_sampler=BatchSampler(SequentialSampler(range(10)), 2, False))
    assert (len(with_batch_size(loader, 5)), len(loader)) == (2, 5)


def test_collections():
    resized = with_batch_size(CombinedLoader({"a": Tagged(1), "b": [Tagged(2)]}, "min_size"), 5)
    assert [batch for batch, *_ in resized] == [{"a": 10, "b": [10]}, {"a": 35, "b": [35]}]


@pytest.mark.parametrize(
    ("loader", "size"), [(Tagged(1), 0), (Tagged(1), 2.5), ([1, 2], 2), (DataLoader([1], None), 2)]
)
def test_what_cannot_be_resized(loader, size):
    with pytest.raises(snapshot.UsageError):
        with_batch_size(loader, size)
