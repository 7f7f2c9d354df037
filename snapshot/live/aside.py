"""Give a Trainer fresh loops, with the live ones set aside. The caller's snapshot undoes all of this."""

from typing import Any

from snapshot.interface import (
    LightningDataModule,
    LightningModule,
    Stage,
    Trainer,
    do_nothing,
    module_for,
    patch,
    progress_kept,
)


def set_aside(trainer: Trainer, model: LightningModule, method: str) -> None:
    """Swap in fresh loops, which stand at the live epoch and step."""
    states = module_for(trainer, "trainer.states")
    with progress_kept(trainer):
        _make_loops(trainer)
    trainer.profiler = module_for(trainer, "profilers").PassThroughProfiler()
    trainer.strategy.connect(model)  # without DDP's wrapper, whose state a trial would change
    trainer.should_stop = False
    trainer.state.fn, trainer.state.status = states.TrainerFn(method), states.TrainerStatus.RUNNING
    trainer.state.stage = states.RunningStage("train" if method == "fit" else method)
    patch(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", do_nothing)  # ranks may differ in a step's batches


def _make_loops(trainer: Trainer) -> None:
    loops, live = module_for(trainer, "loops"), trainer.fit_loop
    limits = (live.min_steps, live.max_steps, live.min_epochs, live.max_epochs)
    trainer.fit_loop = loops._FitLoop(
        trainer, *module_for(trainer, "loops.utilities")._parse_loop_limits(*limits, trainer)
    )
    trainer.fit_loop.epoch_loop.min_steps, trainer.fit_loop.epoch_loop.max_steps = limits[:2]
    for name in ("validate_loop", "test_loop"):
        old = getattr(trainer, name)
        setattr(trainer, name, loops._EvaluationLoop(trainer, old._trainer_fn, old._stage, False, old.inference_mode))
    returning = trainer.predict_loop._return_predictions or trainer.state.fn != "predict"
    trainer.predict_loop = loops._PredictionLoop(trainer, trainer.predict_loop.inference_mode)
    trainer.predict_loop._return_predictions = returning
    trainer._logger_connector = module_for(trainer, "trainer.connectors.logger_connector")._LoggerConnector(trainer)


def attach(
    trainer: Trainer, model: LightningModule, datamodule: LightningDataModule | None, sources: dict[str, Any]
) -> None:
    """Give the fresh loops the model and the data."""
    trainer.datamodule = None
    trainer._data_connector.attach_data(model, datamodule=datamodule)
    for stage, source in sources.items():
        Stage(trainer, stage).set_source(source)


def make_optimizers(trainer: Trainer) -> None:
    strategy = trainer.strategy
    strategy.setup_optimizers(trainer)
    strategy.setup_precision_plugin()
    module_for(trainer, "strategies.strategy")._optimizers_to_device(strategy.optimizers, strategy.root_device)


def let_go(trainer: Trainer) -> None:
    """Stop the workers and drop the results. A loop and its fetcher form a cycle, which would keep both."""
    trainer.predict_loop._predictions = []
    for stage in Stage.all_of(trainer):
        fetcher = stage.loop._data_fetcher
        # One whose loader failed to start has no iterator, and its teardown would raise over the real error.
        if fetcher is not None and fetcher.combined_loader._iterator is not None:
            fetcher.teardown()
