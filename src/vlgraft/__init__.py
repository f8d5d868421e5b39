"""Graft a vision encoder onto a language model, and train the pair on your data."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlgraft.data.images import load_image

__all__ = ["load_image"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without NumPy and Pillow.
    if name == "load_image":
        from vlgraft.data.images import load_image

        return load_image
    raise AttributeError(f"module 'vlgraft' has no attribute {name!r}")
