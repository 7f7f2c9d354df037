"""Libraries store a model with its callbacks, and load it with a list of the classes that they admit."""

import copy
import io
import pickle

import pytest
import torch

from facades import BatchSizeFinder, LearningRateFinder
from tests.kit import make_trainer, outcome, seeded

pytestmark = pytest.mark.filterwarnings("ignore:A batch size of")


def callbacks(rates=LearningRateFinder, **options):
    return [BatchSizeFinder(max_val=8, epochs=[0, 1]), rates(num_training_steps=8, **options)]


def run(pair):
    model, trainer = seeded(), make_trainer(*pair, max_epochs=2)
    trainer.fit(model)
    return outcome(trainer, model)


def shown(size, rate):
    results = [*size.results.values(), size.result, *rate.results.values(), rate.optimal_lr]
    return size.optimal_batch_size, list(size.results), [result and result.to_dict() for result in results]


@pytest.mark.parametrize("has_searched", [False, True])
def test_a_finder_loads_where_only_its_own_class_is_admitted(has_searched):
    pair, file = callbacks(), io.BytesIO()
    if has_searched:
        run(pair)
    torch.save(pair, file)
    file.seek(0)
    with torch.serialization.safe_globals([BatchSizeFinder, LearningRateFinder]):
        loaded = torch.load(file, weights_only=True)
    assert shown(*loaded) == shown(*pair)
    assert run(loaded) == run(pair)


class Former:
    """Pickles a callback as it was before it had a `__getstate__`."""

    def __init__(self, callback):
        self.callback = callback

    def __reduce__(self):
        return object.__new__, (type(self.callback),), vars(self.callback)


def test_a_pickle_that_holds_the_results_as_objects_opens():
    run(pair := callbacks())
    assert shown(*pickle.loads(pickle.dumps([Former(each) for each in pair]))) == shown(*pair)


class UnpicklesItself(LearningRateFinder):
    def __setstate__(self, state):
        vars(self).update(state)


def test_a_copy_keeps_what_plain_data_would_lose():
    run(pair := callbacks(UnpicklesItself))
    assert shown(*copy.deepcopy(pair)) == shown(*pair)
    run(pair := callbacks(rule=lambda rates, losses: rates[0]))
    result = copy.deepcopy(pair[1]).optimal_lr
    assert result.suggestion(skip_begin=2) == result.results["lr"][2]
