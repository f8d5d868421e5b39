"""The device and number format that this process computes in."""

import os

import torch

from vlgraft.errors import UserError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def resolve_precision(precision: str) -> str:
    """`auto` as `bf16` or `fp32`. Most CPUs emulate bf16, which is several times slower."""
    on_gpu = torch.cuda.is_available()
    native_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16" and on_gpu and not native_bf16:
        raise UserError("This GPU does not support bf16. Set model.precision to auto.")
    return precision if precision != "auto" else "bf16" if native_bf16 else "fp32"
