"""Loads an export, with the parts that no stock model has.

Such an export carries a copy of this file, so it imports only torch, transformers and safetensors:

    from modeling_vlgraft import load_model
    model, processor = load_model("path/to/export")
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import Tensor, nn

FORMAT_VERSION = 1
EXTRAS = "extras.json"
EXTRA_WEIGHTS = "extras.safetensors"
BASE = "base"  # Not at the top, where `from_pretrained` would load it and silently miss the rest.


class PixelShuffle(nn.Module):
    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, features: Tensor) -> Tensor:
        """[images, patches, width] -> [images, patches / factor², width * factor²]"""
        side = round(features.shape[1] ** 0.5) // self.factor
        squares = features.unflatten(1, (side, self.factor, side, self.factor)).transpose(2, 3)
        return squares.flatten(3).flatten(1, 2)


class PatchProjector(nn.Module):
    """An MLP with GELU, and then learned positions. Stock Llava's has two layers and none."""

    def __init__(self, in_width: int, width: int, depth: int, positions: str, side: int) -> None:
        super().__init__()
        self.options = {"in_width": in_width, "width": width, "depth": depth}
        self.options |= {"positions": positions, "side": side}  # type: ignore[dict-item]
        for number in range(1, depth + 1):
            self.add_module(f"linear_{number}", nn.Linear(width if number > 1 else in_width, width))
        tables = {"xy": {"y": (side, 1), "x": (1, side)}, "each": {"each": (side, side)}}
        for name, shape in tables.get(positions, {}).items():
            self.register_parameter(name, nn.Parameter(0.02 * torch.randn(*shape, width)))

    def forward(self, features: Tensor) -> Tensor:
        """[..., in_width] -> [..., width], for whole images in reading order."""
        for number, layer in enumerate(self.children()):
            features = layer(F.gelu(features) if number else features)
        side, width = self.options["side"], self.options["width"]
        for table in self.parameters(recurse=False):
            features = (features.view(-1, side, side, width) + table).view_as(features)
        return features


class SoftPrompts(nn.Module):
    """Learned prefixes, and the scores by which a text chooses one."""

    def __init__(self, count: int, length: int, width: int) -> None:
        super().__init__()
        self.options = {"count": count, "length": length, "width": width}
        self.vectors = nn.Parameter(torch.zeros(count, length, width))
        self.retriever = nn.Linear(width, width) if count > 1 else None

    def forward(self, contexts: Tensor) -> Tensor:
        """Each context's mean embedding [contexts, width] -> scores [contexts, prompts]"""
        if self.retriever is None:
            return contexts.new_ones(len(contexts), 1)
        with torch.autocast(contexts.device.type, enabled=False):  # Scores lie close together.
            mapped = self.retriever(torch.cat([contexts.float(), self.vectors.mean(1)]))
            texts, prompts = F.normalize(mapped, dim=1).split([len(contexts), len(self.vectors)])
            return F.softplus(texts @ prompts.T, beta=10)

    def prepend(self, embeddings: Tensor, mask: Tensor, is_text: Tensor) -> tuple[Tensor, ...]:
        """Embeddings and mask with the best prompt after any left padding, and which that was."""
        sums = (embeddings.float() * is_text[..., None]).sum(1)
        chosen, length = self(sums / is_text.sum(1, keepdim=True)).argmax(1), self.vectors.shape[1]
        slots = torch.arange(mask.shape[1] + length, device=mask.device) - mask.argmax(1)[:, None]
        is_prompt = (slots >= 0) & (slots < length)
        longer = embeddings.new_empty(*is_prompt.shape, embeddings.shape[2])
        longer[is_prompt] = self.vectors[chosen].flatten(0, 1).to(longer.dtype)
        longer[~is_prompt] = embeddings.flatten(0, 1)
        return longer, mask.new_ones(is_prompt.shape).masked_scatter(~is_prompt, mask), chosen


class PromptedModel(nn.Module):
    """Takes and returns what the model inside it does, with a soft prompt before each input."""

    def __init__(self, model: Any, soft_prompts: SoftPrompts) -> None:
        super().__init__()
        self.model, self.soft_prompts, self.config = model, soft_prompts, model.config

    @property
    def device(self) -> torch.device:
        return self.model.device

    def forward(self, input_ids: Tensor, **inputs: Any) -> Any:
        """The output has the prompt's positions too, so count from its end."""
        return self._call(self.model, input_ids, **inputs)

    def generate(self, input_ids: Tensor, **inputs: Any) -> Tensor:
        new = self._call(self.model.generate, input_ids, **inputs)
        return torch.cat([input_ids.repeat_interleave(len(new) // len(input_ids), 0), new], dim=1)

    def _call(self, run: Callable[..., Any], ids: Tensor, **inputs: Any) -> Any:
        mask = inputs.pop("attention_mask", torch.ones_like(ids))
        is_text = mask.bool() & (ids != getattr(self.config, "image_token_id", -1))
        embeddings = self.model.get_input_embeddings()(ids)
        embeddings, mask, _ = self.soft_prompts.prepend(embeddings, mask, is_text)
        return run(inputs_embeds=embeddings, attention_mask=mask, **inputs)


class Export(NamedTuple):
    model: Any
    processor: Any  # Of a text model, the tokenizer.
    soft_prompts: SoftPrompts | None


def load_model(folder: str | Path, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """The model and its processor, on the CPU."""
    model, processor, soft_prompts = load_parts(Path(folder), trust_remote_code)
    return PromptedModel(model, soft_prompts) if soft_prompts else model, processor


def load_parts(folder: Path, trust_remote_code: bool = False) -> Export:
    if not (folder / EXTRAS).exists():
        return Export(*_load_stock(folder, trust_remote_code), None)
    extras = json.loads((folder / EXTRAS).read_text())
    if extras["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} is too new for this loader. Use the one inside it.")
    model, processor = _load_stock(folder / BASE, trust_remote_code)
    kinds = {"projector": PatchProjector, "soft_prompts": SoftPrompts}
    parts = nn.ModuleDict({x: kind(**extras[x]) for x, kind in kinds.items() if x in extras})
    parts.requires_grad_(False).load_state_dict(load_file(folder / EXTRA_WEIGHTS), assign=True)
    if "projector" in parts:
        shuffle = PixelShuffle(extras["pixel_shuffle"])
        model.model.multi_modal_projector = nn.Sequential(shuffle, parts["projector"])
    return Export(model, processor, getattr(parts, "soft_prompts", None))


def is_llava(config: Any) -> bool:
    return config.model_type == "llava"


def decoder_of(model: Any) -> Any:
    return model.model.language_model if is_llava(model.config) else model.base_model


def _load_stock(folder: Path, trust_remote_code: bool) -> tuple[Any, Any]:
    trust = {"trust_remote_code": trust_remote_code}
    if is_llava(transformers.AutoConfig.from_pretrained(folder)):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil", **trust)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        processor = transformers.AutoTokenizer.from_pretrained(folder, **trust)
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        # Some releases of transformers default to SDPA, which drops the cap without a word.
        decoder_of(model).set_attn_implementation("eager")
    return model.requires_grad_(False), processor
