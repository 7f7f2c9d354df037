"""Every private name of Lightning and of torch that snaptune uses, checked before anything is changed."""

import functools
import inspect
import operator
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from snapshot.adapter.classes import Trainer, is_a, module_for
from snapshot.adapter.usage import UsageError
from snapshot.errors import listing

TESTED_LIGHTNING, TESTED_TORCH = "2.6", "2.13"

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
    "fit_loop.epoch_loop._results": "_forked_name",
    "fit_loop.epoch_loop.automatic_optimization": "_make_closure _skip_backward _training_step optim_progress",
    "fit_loop.epoch_loop.val_loop": "_combined_loader _data_source _last_val_dl_reload_epoch "
    "_evaluation_step _logged_outputs _max_batches _module_mode _results _seen_batches_per_dataloader _stage "
    "_on_evaluation_end _trainer_fn on_run_end on_run_start reset setup_data",
    "predict_loop": "_combined_loader _data_fetcher _data_source _module_mode _predictions _return_predictions",
    "strategy": "_lightning_module _lightning_optimizers _model",
}
# On objects that a Trainer does not have yet. `_instance_of` makes one of each.
ON_INSTANCES = {
    "callbacks.Timer": "_duration _end_time _start_time",
    "callbacks.ModelCheckpoint": "_every_n_train_steps _last_checkpoint_saved _last_time_checked "
    "_save_last_checkpoint _save_topk_checkpoint",
    "callbacks.LearningRateFinder": "_early_exit",
    "callbacks.StochasticWeightAveraging": "_average_model _device _initialized _swa_epoch_start",
    "core.LightningModule": "_apply_batch_transfer_handler _compiler_ctx _current_fx_name _device _device_mesh "
    "_fabric _fabric_optimizers _log_hyperparams _metric_attributes _on_before_batch_transfer _trainer",
    "callbacks.TQDMProgressBar": "_train_progress_bar",
    "strategies.ModelParallelStrategy": "_tensor_parallel_size",
    "loops.fetchers._DataLoaderIterDataFetcher": "_batch _batch_idx done fetched length",
    "loops.optimization.automatic.Closure": "_backward_fn _result _zero_grad_fn closure consume_result",
    "strategies.DDPStrategy": "_ddp_kwargs _timeout",
    "strategies.launchers._MultiProcessingLauncher": "_start_method get_extra_results",
    "utilities.combined_loader.CombinedLoader": "_iterator _mode",
    "utilities.combined_loader._MaxSizeCycle": "_consumed _idx iterators limits",
    "utilities.combined_loader._Sequential": "_iterator_idx",
}

# By a module or a class. Instances of most of these start processes, so a name that the class's code uses counts too.
IN_TORCH = {
    "torch": "_foreach_copy_ _foreach_norm _make_per_channel_quantized_tensor _make_per_tensor_quantized_tensor",
    "torch:Tensor": "_backward_hooks _base _indices _nnz _post_accumulate_grad_hooks _values _version",
    "torch._C": "DisableTorchFunction _current_graph_task_id _get_privateuse1_backend_name",
    "torch._C:_functions.NllLossBackward0": "_input_metadata _saved_reduction _saved_total_weight",
    "torch._C:_functions.DivBackward0": "_saved_other",
    "torch._C:_functions.MulBackward0": "_saved_other _saved_self",
    "torch.nn:Module": "_buffers _forward_hooks _forward_pre_hooks _modules _non_persistent_buffers_set _parameters "
    "_save_to_state_dict _state_dict_hooks _state_dict_pre_hooks _version",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torch.optim:Optimizer": "_optimizer_state_dict_post_hooks _optimizer_state_dict_pre_hooks",
    "torch.optim.lr_scheduler:LRScheduler": "_last_lr",
    "torch.optim.lr_scheduler:CosineAnnealingLR": "_get_closed_form_lr",
    "torch.optim.lr_scheduler:OneCycleLR": "_schedule_phases",
    "torch.optim.lr_scheduler:SequentialLR": "_milestones _schedulers",
    "torch.utils._pytree": "tree_leaves",
    "torch.utils.data._utils.worker": "_worker_info",
    "torch.utils.data.dataloader": "_DatasetKind",
    "torch.utils.data.dataloader:DataLoader": "_get_iterator _index_sampler _iterator",
    "torch.utils.data.dataloader:_BaseDataLoaderIter": "_auto_collation _base_seed _dataset_kind _num_workers "
    "_num_yielded _sampler_iter",
    "torch.utils.data.dataloader:_SingleProcessDataLoaderIter": "_dataset_fetcher",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter": "_get_data _send_idx _shutdown _shutdown_workers "
    "_task_info _tasks_outstanding _try_get_data _workers",
}
# Checked only for a Trainer with such a strategy, as some builds of torch lack them, and FSDP2 is slow to import.
IN_TORCH_FOR = {
    "ParallelStrategy": {
        "torch.distributed:Reducer": "_get_zeros_like_grad_buckets _rebuild_buckets",
        "torch.distributed.distributed_c10d": "_get_default_store",
        "torch.nn.parallel:DistributedDataParallel": "_get_ddp_logging_data _has_rebuilt_buckets _module_parameters "
        "_remove_autograd_hooks",
    },
    "ModelParallelStrategy": {
        "torch.distributed._composable_state": "_module_state_mapping",
        "torch.distributed.fsdp:FSDPModule": "_get_fsdp_state",
        "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam": "_unsharded_param",
        "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup": "_register_state_dict_hooks "
        "_module_to_pre_load_state_dict_hook_handle _module_to_pre_save_state_dict_hook_handle",
        "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": "_is_root",
        "torch.distributed.tensor:DTensor": "_local_tensor",
    },
}


_passed: set[type] = set()  # the classes of strategy, which tell the namespace too


def check_contract(trainer: Trainer) -> None:
    """Refuse a Lightning or a torch that lacks any of these names."""
    if type(trainer.strategy) in _passed:
        return
    of_lightning = [
        *_missing(IN_MODULES, functools.partial(module_for, trainer)),
        *_missing(ON_TRAINER, lambda path: operator.attrgetter(path)(trainer) if path else trainer, prefix="Trainer."),
        *_missing(ON_INSTANCES, functools.partial(_instance_of, trainer)),
    ]
    tables = [IN_TORCH, *(table for strategy, table in IN_TORCH_FOR.items() if is_a(trainer.strategy, strategy))]
    of_torch = [name for table in tables for name in _missing(table, pkgutil.resolve_name)]
    libraries = (module_for(trainer), of_lightning, TESTED_LIGHTNING), (torch, of_torch, TESTED_TORCH)
    for library, moved, tested in libraries:
        if moved:
            raise UsageError(
                f"{library.__name__} {library.__version__} lacks {listing(moved)}, which snaptune relies on. "
                f"Nothing has been changed. Install its version {tested}, or a newer snaptune."
            )
    _passed.add(type(trainer.strategy))


def _missing(table: dict[str, str], find: Callable[[str], object], prefix: str = "") -> list[str]:
    """The names of a table that their owners lack. `find` gets an owner by its path."""
    missing = []
    for path, names in table.items():
        owner = f"{prefix}{path}".rstrip(".")
        try:
            present = _names_in(find(path))
        except (ImportError, AttributeError, TypeError):
            missing.append(owner)
        else:
            missing += [f"{owner}.{name}" for name in names.split() if name not in present]
    return missing


def _names_in(owner: object) -> set[str]:
    """An object's attributes. For a class, also the names and strings in its methods, which set those of instances."""
    names = set(dir(owner))
    members = vars(owner).values() if isinstance(owner, type) else ()
    for method in map(inspect.unwrap, filter(inspect.isfunction, members)):
        if inspect.isfunction(method):
            names.update(method.__code__.co_names, map(str, method.__code__.co_consts))
    return names


def _instance_of(trainer: Trainer, path: str) -> Any:
    module, _, name = path.rpartition(".")
    cls = getattr(module_for(trainer, module), name)
    parameters = inspect.signature(cls).parameters.values()
    return cls(*([] for each in parameters if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD))
