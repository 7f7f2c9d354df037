"""Tunes and fits on two ranks, however they are launched. Each process that gets to the end writes what it has."""

import json
import os
import sys

import facades
from tests.kit import Classifier, make_trainer, seeded

if __name__ == "__main__":
    strategy, door, nodes = sys.argv[1:]
    model = seeded(Classifier, lr=1e-7, batch_size=2, limit=10)
    finder = facades.LearningRateFinder(num_training_steps=8)
    callbacks = [finder, facades.BatchSizeFinder()] if door == "callbacks" else []
    flags = {"strategy": strategy, "devices": 2 // int(nodes), "num_nodes": int(nodes), "max_epochs": 1}
    trainer = make_trainer(*callbacks, **flags)
    if door == "tune":
        finder.optimal_lr = facades.tune(
            trainer, model, scale_batch_size_kwargs={}, lr_find_kwargs={"num_training": 8}
        )["lr_find"]
    trainer.fit(model)
    found = {**model.hparams, "suggestion": finder.optimal_lr.suggestion(), "bias": model.head[1].bias.tolist()}
    with open(f"process-{os.getpid()}.json", "w") as file:
        json.dump(found, file)
