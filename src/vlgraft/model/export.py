"""Writes the merged model, and proves that it computes what was trained."""

import gc
import shutil
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from vlgraft.config.pretrained import context_length
from vlgraft.data.encode import RowEncoder
from vlgraft.data.packs import pack_rows
from vlgraft.data.records import ImageFile, Turn
from vlgraft.data.rows import Row
from vlgraft.errors import UserError
from vlgraft.model.bundle import load_bundle
from vlgraft.model.compare import agree, relative_error
from vlgraft.model.device import DTYPES
from vlgraft.model.graft import Graft
from vlgraft.model.head import Head, find_head
from vlgraft.model.lora import merge_adapter
from vlgraft.model.portable import Export, is_llava
from vlgraft.model.rounding import round_at_random
from vlgraft.model.stock import load_export, save_export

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
        export = load_export(folder, device, trust_remote_code)
        exported = _exported_logits(export, image, row)
        error = relative_error(exported, trained)
        if not agree(exported, trained, export.model.dtype):
            raise UserError(f"The export's logits differ from the trained model's by {error:.1%}.")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # Nobody should ship an unchecked model.
        raise
    return error


def _save_merged(graft: Graft, folder: Path) -> None:
    torch.manual_seed(0)
    if graft.adapter is not None:
        merge_adapter(graft.adapter)
    dtype = DTYPES[graft.precision]
    for model in filter(None, (graft.language, graft.tower)):
        for weight in model.parameters():  # What has trained was kept in fp32.
            if weight in graft.changed or model is graft.tower:
                weight.data = round_at_random(weight.data, dtype)
        model.config.dtype = dtype
    save_export(graft, folder)


@torch.no_grad()
def _trained_logits(graft: Graft, image: Image.Image) -> tuple[Row, Tensor]:
    """By the path of training: our tokenizing, encoder and packs, and unmerged adapters."""
    encoder = graft.encoder()
    num_patches = encoder.num_tokens if encoder else 0
    num_prompt_tokens = graft.base_models.design.num_prompt_tokens
    max_length = context_length(graft.language.config, num_patches + 1024) - num_prompt_tokens
    images = [ImageFile("", "")] if encoder else []
    turns = [Turn("user", ("",) * len(images) + (QUESTION,))]
    row = RowEncoder(graft.tokenizer, num_patches, max_length).answer_row(turns, images, ANSWER)
    model = graft.packed(row.num_tokens + num_prompt_tokens)
    (pack,) = pack_rows([row], num_patches, model.dense_shape())
    features = encoder.encode([encoder.resize(image)])[0] if encoder else torch.empty(0)
    return row, _logits(model.target_states(pack, features), graft.head)


@torch.no_grad()
def _exported_logits(export: Export, image: Image.Image, row: Row) -> Tensor:
    model, processor, soft_prompts = export
    parts = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": parts if row.images else QUESTION}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    answer_ids = list(row.sequences[0][row.answers[0].start :])
    token_ids = torch.tensor([prompt.input_ids[0].tolist() + answer_ids[:-1]], device=model.device)
    if token_ids.shape[1] + 1 != row.num_tokens:
        raise UserError("The exported processor tokenizes a prompt differently from training.")
    embeddings = model.get_input_embeddings()(token_ids)
    if soft_prompts:
        is_text = token_ids != getattr(model.config, "image_token_id", -1)
        is_text[:, prompt.input_ids.shape[1] :] = False
        embeddings, *_ = soft_prompts.prepend(embeddings, torch.ones_like(token_ids), is_text)
    if is_llava(model.config):
        pixels = prompt.pixel_values.to(model.device, model.dtype)
        states = model.model(inputs_embeds=embeddings, pixel_values=pixels)[0]
        head = Head(model.lm_head.weight)
    else:
        states, head = model.base_model(inputs_embeds=embeddings)[0], find_head(model)
    return _logits(states[0, -len(answer_ids) :], head)


def _logits(states: Tensor, head: Head) -> Tensor:
    """In fp32 and centred. GPT-2's lie near -100, which would swamp both bf16 and any error."""
    logits = head._replace(weight=head.weight.float()).logits(states.float())
    return (logits - logits.mean(-1, keepdim=True)).cpu()
