"""Pins the name of a model or a tokenizer to a revision."""

from pathlib import Path

from vlgraft.data.digests import DigestCache, combined_digest
from vlgraft.errors import UserError, first_line


def pin(key: str, name: str, cache: DigestCache) -> dict[str, str]:
    """The revision is the Hub's commit, or a digest of the local files. `key` is the setting."""
    path, is_tokenizer = Path(name).expanduser(), key == "model.tokenizer"
    marker = "tokenizer_config.json" if is_tokenizer else "config.json"
    if is_tokenizer and not (path / marker).is_file() and (path / "tokenizer.json").is_file():
        path /= "tokenizer.json"
    files = [path] if is_tokenizer and path.is_file() else []
    if (path / marker).is_file():
        files = sorted(each for each in path.iterdir() if each.is_file())
    if files:
        digests = cache.of_files(list(map(str, files)))
        return {"source": str(path), "revision": combined_digest(digests.values())}
    if path.exists() or name.startswith(("/", ".", "~")) or name.endswith(".json"):
        kind = (
            "a tokenizer.json, or a folder with one"
            if is_tokenizer
            else "a folder with a config.json"
        )
        raise UserError(f"{key}: {name} is not {kind}.")

    from huggingface_hub import hf_hub_download

    source, _, revision = name.partition("@")
    wanted = "tokenizer.json" if is_tokenizer else marker
    try:
        # The file lands in a folder named after the commit. Offline, the last one seen is used.
        file = hf_hub_download(source, wanted, revision=revision or None)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{key}: {name} is neither a folder nor a model that the Hub will serve "
            f"({first_line(error)}). A private or gated model needs `hf auth login`."
        ) from None
    return {"source": source, "revision": Path(file).parent.name}
