"""How large a model's weights have grown."""

import math

import torch
from torch.nn.parameter import is_lazy

from snapshot.adapter import LightningModule


def largest_weight(model: LightningModule) -> float:
    """Among those that train. NaN if one is."""
    weights = [getattr(each, "_local_tensor", each) for each in model.parameters() if each.requires_grad]
    dense = [each.detach() for each in weights if not is_lazy(each) and each.numel() and each.layout is torch.strided]
    return float(torch.nn.utils.get_total_norm(dense, math.inf))
