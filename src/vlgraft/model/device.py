"""The device and number format that this process computes in."""

import os
import resource
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from vlgraft.errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    # cuDNN plans each new shape of attention afresh, and every step of decoding has one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def computing_in(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def resolve_precision(precision: str) -> str:
    """`auto` as `bf16` or `fp32`. Most CPUs emulate bf16, which is several times slower."""
    on_gpu = torch.cuda.is_available()
    native_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and on_gpu and not native_bf16:
        raise UserError("This GPU does not support bf16. Set model.precision to auto.")
    return precision if precision != "auto" else "bf16" if native_bf16 else "fp32"


def peak_memory_gb() -> float:
    """Of this process's GPU or, without one, of the process."""
    if torch.cuda.is_available():
        return round(torch.cuda.max_memory_allocated() / 1e9, 2)
    unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, 2)
