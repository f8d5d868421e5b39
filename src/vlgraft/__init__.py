"""Graft a vision encoder onto a language model, and train the pair on your data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlgraft.data.images import load_image
    from vlgraft.model.portable import load_model

__all__ = ["load_image", "load_model"]
_MODULES = {"load_image": "vlgraft.data.images", "load_model": "vlgraft.model.portable"}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without NumPy, Pillow and torch.
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'vlgraft' has no attribute {name!r}")
