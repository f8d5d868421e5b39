"""Graft a vision encoder onto a language model, and train the pair on your data."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlgraft.chat.session import Chat, Sampling
    from vlgraft.data.images import load_image
    from vlgraft.errors import UserError
    from vlgraft.model.portable import load_model

__all__ = ["Chat", "Sampling", "UserError", "load_image", "load_model"]
_MODULES = {
    "Chat": "vlgraft.chat.session",
    "Sampling": "vlgraft.chat.session",
    "UserError": "vlgraft.errors",
    "load_image": "vlgraft.data.images",
    "load_model": "vlgraft.model.portable",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without NumPy, Pillow and torch.
    if name in _MODULES:
        return getattr(importlib.import_module(_MODULES[name]), name)
    raise AttributeError(f"module 'vlgraft' has no attribute {name!r}")
