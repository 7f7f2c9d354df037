import pytest
import torch

from facades import BatchSizeFinder, LearningRateFinder, tune
from tests.kit import Classifier, make_trainer, outcome, seeded


class CountsItsSteps(Classifier):
    def setup(self, stage):
        self.count()  # so that nothing in `setup` names the settings

    def count(self):
        self.total = 40 // self.hparams.batch_size * 4
        self.floor = self.hparams.lr / 10

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total, self.floor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fitted(*callbacks, **values):
    trainer, model = make_trainer(*callbacks), seeded(CountsItsSteps, **values)
    trainer.fit(model)
    return model, outcome(trainer, model)


@pytest.mark.parametrize("finder", [BatchSizeFinder(max_val=4), LearningRateFinder(num_training_steps=10)])
def test_numbers_that_setup_works_out_follow_the_answer(finder):
    model, tuned = fitted(finder)
    assert (model.total, model.floor) != (20, 0.001)
    by_hand = fitted(**model.hparams)[1]
    assert (tuned["weights"], tuned["optimizers"]) == (by_hand["weights"], by_hand["optimizers"])


@pytest.mark.parametrize("lr", [0.01, 0.001])  # the values that a search itself looks at
@pytest.mark.parametrize("door", ["tune", "lr_find", "callback"])
def test_a_rate_that_reaches_the_optimizer_only_through_setup_is_that_of_the_run_by_hand(door, lr):
    class Scaled(Classifier):
        def setup(self, stage):
            self.scaled = self.hparams.lr / 32

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.scaled)

    trainer, model = (
        make_trainer(*[LearningRateFinder(num_training_steps=10)] * (door == "callback")),
        seeded(Scaled, lr),
    )
    if door != "callback":
        tune(trainer, model, **{"lr_find_kwargs": {"num_training": 10}} if door == "lr_find" else {})
    trainer.fit(model)
    make_trainer().fit(by_hand := seeded(Scaled, **model.hparams))
    assert model.hparams.lr > lr and outcome(trainer, model)["weights"] == outcome(by_hand.trainer, by_hand)["weights"]


def test_a_setup_that_cannot_run_twice_is_named():
    class Consumes(Classifier):
        def setup(self, stage):
            del self.raw

    model = Consumes()
    model.raw = []
    with pytest.warns(UserWarning, match="`setup` failed when it was run again with the tuned `lr`"):
        make_trainer(LearningRateFinder(num_training_steps=10)).fit(model)
