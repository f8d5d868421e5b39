"""Writes the merged model, and proves that it computes what was trained."""

import gc
import shutil
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from vlgraft.config.pretrained import context_length
from vlgraft.data.encode import RowEncoder
from vlgraft.data.packs import PackShape, PrefixTree
from vlgraft.data.records import ImageFile, Record, Turn
from vlgraft.data.rows import Row
from vlgraft.errors import UserError
from vlgraft.model.bundle import load_bundle
from vlgraft.model.compare import agree, relative_error
from vlgraft.model.graft import Graft
from vlgraft.model.llava import as_llava, llava_processor, load_export
from vlgraft.model.lora import merge_adapter

QUESTION, ANSWER = "What?", "A fractal."


def export_bundle(
    bundle: Path, folder: Path, device: torch.device, trust_remote_code: bool = False
) -> float:
    """Returns the relative error between the trained logits and the reloaded export's.

    Each of the three steps loads its own model, so only one is in memory at a time.
    """
    image = Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 50).convert("RGB")
    row, trained = _trained_logits(load_bundle(bundle, device, trust_remote_code), image)
    gc.collect()
    try:
        _save_merged(load_bundle(bundle, device, trust_remote_code), folder)
        gc.collect()
        model, processor = load_export(folder, device, trust_remote_code)
        exported = _stock_logits(model, processor, image, row)
        error = relative_error(exported, trained)
        if not agree(exported, trained, model.dtype):
            raise UserError(f"The export's logits differ from the trained model's by {error:.1%}.")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Nobody should ship an unchecked model.
        raise
    return error


def _save_merged(graft: Graft, folder: Path) -> None:
    if graft.adapter is not None:
        merge_adapter(graft.adapter)
    as_llava(graft).save_pretrained(folder)
    llava_processor(graft).save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):  # Written for their owner only, unlike the rest.
        shutil.copymode(folder / "config.json", weights)


@torch.no_grad()
def _trained_logits(graft: Graft, image: Image.Image) -> tuple[Row, Tensor]:
    """By the path of training: our tokenizing, encoder and packs, and unmerged adapters."""
    encoder = graft.encoder()
    max_length = context_length(graft.language.config, encoder.num_tokens + 1024)
    record = Record(0, (Turn("user", ("", QUESTION)), Turn("assistant", (ANSWER,))))
    row_encoder = RowEncoder(graft.tokenizer, encoder.num_tokens, max_length)
    row, _ = row_encoder.encode(record, [ImageFile("", "")])
    (pack,) = PrefixTree([row], encoder.num_tokens).packs(PackShape(max_length))
    model = graft.packed(row.num_tokens)
    states = model.target_states(pack, encoder.encode([encoder.preprocess(image)])[0])
    return row, _logits(states, model.head)


@torch.no_grad()
def _stock_logits(model: Any, processor: Any, image: Image.Image, row: Row) -> Tensor:
    content = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device, model.dtype)
    answer_ids = row.sequences[0][row.answers[0].start :]
    token_ids = torch.tensor([prompt.input_ids[0].tolist() + answer_ids[:-1]], device=model.device)
    if token_ids.shape[1] + 1 != row.num_tokens:
        raise UserError("The exported processor tokenizes a prompt differently from training.")
    states = model.model(input_ids=token_ids, pixel_values=prompt.pixel_values).last_hidden_state
    return _logits(states[0, -len(answer_ids) :], model.lm_head)


def _logits(states: Tensor, head: Any) -> Tensor:
    """In fp32 and centred. GPT-2's lie near -100, which would swamp both bf16 and any error."""
    logits = states.float() @ head.weight.float().T
    return (logits - logits.mean(-1, keepdim=True)).cpu()
