"""Named tensors in a run of safetensors files, so that no more than one file is ever in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from vlgraft.launch import rank

BYTES_PER_FILE = 2 * 10**9


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Every rank draws the tensors, as that may gather them. Only the first writes."""
    pending: dict[str, Tensor] = {}
    number = size = 0
    for name, tensor in tensors:
        if rank() == 0:
            if size + tensor.nbytes > BYTES_PER_FILE and pending:
                save_file(pending, folder / f"{stem}-{number:05}.safetensors")
                pending, number, size = {}, number + 1, 0
            pending[name] = tensor.detach().to("cpu", copy=True).contiguous()
            size += tensor.nbytes
    if pending:
        save_file(pending, folder / f"{stem}-{number:05}.safetensors")


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob(f"{stem}-*.safetensors")):
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
