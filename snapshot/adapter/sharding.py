"""What FSDP2 keeps out of the undo log's reach."""

import sys
from typing import Any

from snapshot.adapter.annotations import LightningModule
from snapshot.errors import listing, warn


def sharded_modules(model: LightningModule | None) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    cls = getattr(fsdp, "FSDPModule", None)
    if cls is None or model is None or not cls.__subclasses__():  # sharding a module gives it a subclass
        return []
    return [module for module in model.modules() if isinstance(module, cls)]


def reshard(model: LightningModule | None) -> None:
    """Put the shards back. After a forward pass alone, FSDP2 leaves gathered copies registered in their place."""
    for module in sharded_modules(model):
        module.reshard()


def abandon_step(model: LightningModule) -> None:
    """Reset FSDP2 after an error in the middle of a pass, or it would take the next step for the rest of that."""
    for module in sharded_modules(model):
        if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
            module.reset_iter_state()
        for parameter in _with_whole_gradients(module):  # torch's reset leaves them
            parameter._unsharded_param.grad = parameter.unsharded_accumulated_grad = None


def warn_of_whole_gradients(model: LightningModule | None) -> None:
    held = list(filter(_with_whole_gradients, sharded_modules(model)))
    if held and model is not None:
        names = [f"model.{name}".rstrip(".") for name, module in model.named_modules() if module in held]
        warn(
            f"FSDP2 keeps gradients of {listing(names, 4)} to itself until they are reduced, so a restore or a search "
            "loses them. Capture or search after an optimizer step, or leave `set_requires_gradient_sync` on."
        )


def _with_whole_gradients(module: Any) -> list[Any]:
    """FSDP2's records of those parameters whose gradient has not been reduced to a shard yet."""
    gathered = (each for group in _groups_of(module) for each in group.fsdp_params if "_unsharded_param" in vars(each))
    return [
        each
        for each in gathered
        if each._unsharded_param.grad is not None or each.unsharded_accumulated_grad is not None
    ]


def _groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def mend_sharding(modules: list[Any], model: LightningModule | None) -> None:
    """After a restore, bring what FSDP2 keeps to itself in line with the modules that were sharded before it."""
    still = set(map(id, sharded_modules(model)))
    for module in modules:
        if id(module) not in still:  # torch refuses to shard a module twice, even one that is whole again
            sys.modules["torch.distributed._composable_state"]._module_state_mapping.pop(module, None)
            continue
        for group in _groups_of(module):
            # The first forward pass adds the hooks that reshard for `state_dict`, and no later one would.
            handles = group._module_to_pre_save_state_dict_hook_handle
            if any(handle.id not in owner._state_dict_pre_hooks for owner, handle in handles.items()):
                handles.clear()
                group._module_to_pre_load_state_dict_hook_handle.clear()
                group._register_state_dict_hooks()
