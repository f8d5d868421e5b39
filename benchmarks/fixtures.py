"""Real architectures with random weights, and made-up rows and JPEG files. None needs a network."""

import json
import math
import string
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from scipy.special import ndtri
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from vlgraft.model.device import DTYPES, local_device, resolve_precision

# With no system prompt, which vlgraft would share and its peers would not.
TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
DOCUMENT_TOKENS = 1024
IMAGE_SIZE = (640, 480)  # COCO's usual one.


class Size(NamedTuple):
    title: str
    vision: Any
    language: Any


def _encoder(
    kind: Any, width: int, mlp: int, depth: int, heads: int, pixels: int, patch: int
) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": depth}
    return kind(**sizes, num_attention_heads=heads, image_size=pixels, patch_size=patch)


def _decoder(
    kind: Any, width: int, mlp: int, depth: int, heads: tuple[int, int], vocabulary: int, tied: bool
) -> Any:
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": depth}
    sizes |= {"num_attention_heads": heads[0], "num_key_value_heads": heads[1]}
    tokens = {"vocab_size": vocabulary, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    return kind(**sizes, **tokens, tie_word_embeddings=tied, max_position_embeddings=4096)


SIZES = {
    "tiny": Size(
        "a check of the benchmark itself",
        _encoder(hf.SiglipVisionConfig, 32, 64, 3, 2, 32, 8),
        _decoder(hf.LlamaConfig, 32, 64, 2, (2, 1), 4096, True),
    ),
    "135m": Size(
        "SigLIP-base + SmolLM2-135M",
        _encoder(hf.SiglipVisionConfig, 768, 3072, 12, 12, 224, 16),
        _decoder(hf.LlamaConfig, 576, 1536, 30, (9, 3), 49152, True),
    ),
    "0.5b": Size(
        "SigLIP-so400m + Qwen2.5-0.5B",
        _encoder(hf.SiglipVisionConfig, 1152, 4304, 27, 16, 384, 14),
        _decoder(hf.Qwen2Config, 896, 4864, 24, (14, 2), 151936, True),
    ),
    "1.4b": Size(
        "ten times SmolLM2-135M",
        _encoder(hf.SiglipVisionConfig, 32, 64, 3, 2, 32, 8),
        _decoder(hf.LlamaConfig, 2048, 6144, 26, (32, 8), 49152, True),
    ),
    "7b": Size(
        "CLIP-L/336 + Llama-7B",
        _encoder(hf.CLIPVisionConfig, 1024, 4096, 24, 16, 336, 14),
        _decoder(hf.LlamaConfig, 4096, 11008, 32, (32, 32), 32064, False),
    ),
}


def write_models(folder: Path, size: Size) -> None:
    """As `vision/` and `language/`, unless they are there."""
    if (done := folder / "vision/preprocessor_config.json").exists():
        return
    parts = {
        "language": (hf.AutoModelForCausalLM, size.language),
        "vision": (hf.AutoModel, size.vision),
    }
    torch.manual_seed(0)
    for name, (kind, config) in parts.items():
        with local_device():
            model = kind.from_config(config, dtype=DTYPES[resolve_precision("auto")])
        model.save_pretrained(folder / name)
        del model
        torch.cuda.empty_cache()
    _tokenizer().save_pretrained(folder / "language")
    done.write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 3}))


def write_rows(path: Path, kind: str, num_rows: int, rows_per_image: int = 0) -> Path:
    """`kind` is captions, instructions, questions or documents. 0 rows for an image is none.

    Lengths are log-normal, as in LLaVA's sets: a median of 22 tokens for a caption and its
    question, and of 110 for an instruction and its answer. The texts depend on `kind` alone.
    """
    random = np.random.default_rng(0)
    # Each quantile comes four times, so that a CPU's short epoch needs no padding, like a long one.
    normal = ndtri((random.permutation(num_rows) // 4 + 0.5) / math.ceil(num_rows / 4))
    lengths = {
        "captions": np.exp(3.1 + 0.4 * normal).clip(8, 100),
        "instructions": np.exp(4.7 + 0.9 * normal).clip(12, 1200),
        "questions": np.exp(2.9 + 0.3 * normal).clip(8, 40),
        "documents": np.full(num_rows, DOCUMENT_TOKENS - 1),
    }[kind].astype(int)
    answer_share = 0.15 if kind == "questions" else 0.65
    rows: list[dict[str, Any]] = []
    for number, length in enumerate(lengths):
        words, cut = random.choice(_words(), length), int(length * (1 - answer_share))
        texts = {"question": " ".join(words[:cut]), "answer": " ".join(words[cut:])}
        rows.append({"text": " ".join(words)} if kind == "documents" else texts)
        if rows_per_image:
            rows[-1]["image"] = str(
                path.parent.absolute() / f"images/{number // rows_per_image}.jpg"
            )
    (path.parent / "images").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(_write_image, {Path(row["image"]) for row in rows if "image" in row}))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _write_image(path: Path) -> None:
    """Smooth shapes and some grain, which make a file of a photo's size: about 130 kB."""
    if not path.exists():
        random = np.random.default_rng(int(path.stem))
        shapes = Image.fromarray(random.integers(30, 225, (24, 32, 3), np.uint8)).resize(IMAGE_SIZE)
        grain = random.integers(-14, 14, (*IMAGE_SIZE[::-1], 1), np.int16)
        Image.fromarray((shapes + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)


@cache
def _words() -> np.ndarray:
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), (500, 4))
    return np.array(["".join(each) for each in letters])


def _tokenizer() -> Any:
    """Each of the words is one token, with or without a space before it."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=["<pad>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([f"{x} {x}" for x in (*_words(), "user", "assistant")], trainer)
    tokens = {"pad_token": "<pad>", "eos_token": "<|im_end|>"}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **tokens)
