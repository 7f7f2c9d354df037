"""Every private name of Lightning that snaptune uses, checked before anything is changed."""

import functools
import inspect
import operator
from typing import Any

from snapshot.adapter.classes import Trainer, module_for, namespace_of
from snapshot.adapter.usage import UsageError
from snapshot.errors import listing

TESTED_VERSION = "2.6"

IN_MODULES = {
    "loops": "_EvaluationLoop _FitLoop _PredictionLoop",
    "loops.fit_loop": "_set_sampler_epoch",
    "loops.loop": "_Loop",
    "loops.progress": "_BaseProgress",
    "loops.utilities": "_parse_loop_limits",
    "overrides.distributed": "_IndexBatchSamplerWrapper",
    "strategies.launchers.launcher": "_Launcher",
    "strategies.strategy": "_optimizers_to_device",
    "trainer.call": "_call_callback_hooks _call_configure_model _call_lightning_datamodule_hook "
    "_call_lightning_module_hook _call_strategy_hook _interrupt",
    "trainer.configuration_validator": "_verify_loop_configurations",
    "trainer.connectors.callback_connector": "_validate_callbacks_list",
    "trainer.connectors.data_connector": "_parse_num_batches _process_dataloader _request_dataloader "
    "_resolve_overfit_batches",
    "trainer.connectors.logger_connector": "_LoggerConnector",
    "trainer.connectors.logger_connector.result": "_Metadata _ResultCollection _ResultMetric _Sync",
    "trainer.connectors.signal_connector": "_SignalConnector",
    "core.module": "_DeviceDtypeModuleMixin",
    "trainer.setup": "_determine_batch_limits",
    "utilities.argparse": "_parse_env_variables",
    "utilities.compile": "_maybe_unwrap_optimized",
}
ON_TRAINER = {
    "": "_evaluation_loop _loggers _results _run _run_sanity_check _teardown",
    "_accelerator_connector": "cluster_environment",
    "_callback_connector": "_attach_model_callbacks _attach_model_logging_functions _reorder_callbacks",
    "_checkpoint_connector": "_ckpt_path _loaded_checkpoint _select_ckpt_path _user_managed restore_callbacks "
    "_restore_modules_and_callbacks restore_datamodule restore_model restore_training_state resume_end resume_start",
    "_signal_connector": "register_signal_handlers",
    "_data_connector": "attach_data prepare_data",
    "_logger_connector": "_callback_metrics _current_fx _first_loop_iter _logged_metrics _progress_bar_metrics "
    "log_metrics",
    "fit_loop": "_combined_loader _data_fetcher _data_source _last_train_dl_reload_epoch advance epoch_progress "
    "max_batches on_advance_end on_advance_start on_run_end on_run_start run setup_data",
    "fit_loop.epoch_loop": "_batches_that_stepped _num_ready_batches_reached _results _should_accumulate "
    "_should_check_val_epoch _should_check_val_fx _update_learning_rates advance batch_progress done "
    "manual_optimization on_advance_end reset update_lr_schedulers",
    "fit_loop.epoch_loop.automatic_optimization": "_make_closure _skip_backward _training_step optim_progress",
    "fit_loop.epoch_loop.val_loop": "_combined_loader _data_source _last_val_dl_reload_epoch "
    "_evaluation_step _logged_outputs _max_batches _module_mode _results _seen_batches_per_dataloader _stage "
    "_trainer_fn on_run_end on_run_start reset setup_data",
    "predict_loop": "_combined_loader _data_fetcher _data_source _module_mode _predictions _return_predictions",
    "strategy": "_lightning_module _lightning_optimizers _model",
}
# On objects that a Trainer does not have yet. `instance_of` makes one of each.
ON_INSTANCES = {
    "callbacks.Timer": "_duration _end_time _start_time",
    "callbacks.ModelCheckpoint": "_every_n_train_steps _last_checkpoint_saved _last_time_checked "
    "_save_last_checkpoint _save_topk_checkpoint",
    "callbacks.StochasticWeightAveraging": "_average_model _device",
    "core.LightningModule": "_apply_batch_transfer_handler _compiler_ctx _current_fx_name _device _device_mesh "
    "_fabric _fabric_optimizers _log_hyperparams _metric_attributes _on_before_batch_transfer _trainer",
    "callbacks.TQDMProgressBar": "_train_progress_bar",
    "strategies.ModelParallelStrategy": "_tensor_parallel_size",
    "loops.fetchers._DataLoaderIterDataFetcher": "_batch _batch_idx done fetched length",
    "loops.optimization.automatic.Closure": "_backward_fn _result _zero_grad_fn closure consume_result",
    "strategies.DDPStrategy": "_timeout",
    "strategies.launchers._MultiProcessingLauncher": "_start_method get_extra_results",
    "utilities.combined_loader.CombinedLoader": "_iterator _mode",
    "utilities.combined_loader._MaxSizeCycle": "_consumed _idx iterators limits",
    "utilities.combined_loader._Sequential": "_iterator_idx",
}

_passed: set[str | None] = set()


def check_contract(trainer: Trainer) -> None:
    if namespace_of(trainer) in _passed:
        return
    if moved := missing_names(trainer):
        raise UsageError(
            f"{namespace_of(trainer)} {module_for(trainer).__version__} lacks {listing(moved)}, which snaptune "
            f"relies on. Nothing has been changed. Install Lightning {TESTED_VERSION}, or a newer snaptune."
        )
    _passed.add(namespace_of(trainer))


def missing_names(trainer: Trainer) -> list[str]:
    owners = [(path, functools.partial(module_for, trainer, path), names) for path, names in IN_MODULES.items()]
    for path, names in ON_TRAINER.items():
        find = functools.partial(operator.attrgetter(path) if path else lambda obj: obj, trainer)
        owners.append((f"Trainer.{path}".rstrip("."), find, names))
    owners += [(path, functools.partial(instance_of, trainer, path), names) for path, names in ON_INSTANCES.items()]
    missing = []
    for path, find, names in owners:
        try:
            present = dir(find())
        except (ImportError, AttributeError, TypeError):
            missing.append(path)
        else:
            missing += [f"{path}.{name}" for name in names.split() if name not in present]
    return missing


def instance_of(trainer: Trainer, path: str) -> Any:
    module, _, name = path.rpartition(".")
    cls = getattr(module_for(trainer, module), name)
    parameters = inspect.signature(cls).parameters.values()
    return cls(*([] for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD))
