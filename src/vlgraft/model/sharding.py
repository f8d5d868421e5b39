"""Works on a model whose weights ZeRO-3 has spread over the ranks. All ranks must take part.

On any other model these do nothing.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vlgraft.model.weights import layer_stack


@contextmanager
def sharding_as_it_loads(dtype: torch.dtype) -> Iterator[None]:
    """transformers then makes each layer in shards, and fills it from the file in its turn."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
    }
    _held_weakly_by_transformers = HfDeepSpeedConfig(config)
    try:
        yield
    finally:
        unset_hf_deepspeed_config()


def gathered(weights: Iterable[nn.Parameter], changes: bool = False) -> AbstractContextManager[Any]:
    """The weights are whole within this block."""
    sharded = [weight for weight in weights if hasattr(weight, "ds_id")]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if changes else None)


@contextmanager
def runnable(model: nn.Module, changes: bool = False) -> Iterator[None]:
    """Lets the model run before it is on the engine, with one layer whole at a time."""
    if not any(hasattr(weight, "ds_id") for weight in model.parameters()):
        yield
        return
    layers = layer_stack(model)
    inner = set(layers.parameters())
    for layer in layers:
        layer.forward = partial(checkpoint, _run_whole, layer, use_reentrant=False)
    try:
        with gathered((each for each in model.parameters() if each not in inner), changes):
            yield
    finally:
        for layer in layers:
            del layer.forward


def _run_whole(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    with gathered(layer.parameters()):
        weights = {name: weight.detach().clone() for name, weight in layer.named_parameters()}
    wrapper = vars(layer).pop("forward")
    try:
        return torch.func.functional_call(layer, weights, arguments, options)
    finally:
        layer.forward = wrapper
