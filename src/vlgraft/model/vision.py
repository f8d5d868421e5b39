"""The vision encoder: pixels in, one feature vector for each patch out."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor
from transformers import AutoModel, CLIPImageProcessorPil

from vlgraft.config.pretrained import BaseModels
from vlgraft.errors import UserError
from vlgraft.model.onednn import use_onednn
from vlgraft.model.portable import PixelShuffle
from vlgraft.model.weights import layer_stack, load_frozen


def load_tower(models: BaseModels, dtype: torch.dtype) -> Any:
    assert models.vision
    config = models.vision_config()
    if hasattr(config, "vision_use_head"):
        config.vision_use_head = False
    tower = load_frozen(models.vision, AutoModel, config=config, dtype=dtype)
    num_class_tokens(tower)  # Refuses a tower that Llava cannot use, before anything else trips.
    size = models.image_size()
    return tower if size == config.image_size else _with_image_size(tower, size)


def load_image_processor(models: BaseModels) -> Any:
    """The encoder's own normalisation. Images are squeezed to a square, as a crop loses edges."""
    square = dict.fromkeys(("height", "width"), models.image_size())
    own = models.preprocessing()
    names = ("do_normalize", "image_mean", "image_std", "do_rescale", "rescale_factor", "resample")
    kept = {name: own[name] for name in names if own.get(name) is not None}
    return CLIPImageProcessorPil(size=square, crop_size=square, do_center_crop=False, **kept)


def num_patches(tower: Any) -> int:
    return (tower.config.image_size // tower.config.patch_size) ** 2


@torch.no_grad()
def num_class_tokens(tower: Any) -> int:
    """How many tokens the tower puts before its patches."""
    size = tower.config.image_size
    pixels = torch.zeros(1, 3, size, size, dtype=tower.dtype, device=tower.device)
    tokens = tower.embeddings(pixels) if hasattr(tower, "embeddings") else None
    count = tokens.shape[1] - num_patches(tower) if isinstance(tokens, Tensor) else -1
    if count not in (0, 1):
        raise UserError(
            "model.vision: stock Llava needs one token for each patch and at most one more, "
            "as SigLIP, CLIP, DINOv2 and ViT give. Choose another encoder."
        )
    return count


def _with_image_size(tower: Any, size: int) -> Any:
    """Resamples the position table once, so that stock Llava needs no flag to run at this size."""
    config = tower.config
    num_tokens = num_class_tokens(tower) + (size // config.patch_size) ** 2
    tokens = torch.empty(1, num_tokens, config.hidden_size)
    state = tower.state_dict()
    names = [name for name in state if "position_embedding" in name]
    if len(names) != 1 or not hasattr(tower.embeddings, "interpolate_pos_encoding"):
        raise UserError(f"model.image_size: this encoder only runs at {config.image_size} pixels.")
    dtype, shape = tower.dtype, state[names[0]].shape
    table = tower.embeddings.float().interpolate_pos_encoding(tokens, size, size)
    state[names[0]] = table.reshape(*shape[:-2], num_tokens, shape[-1]).to(dtype).contiguous()
    config.image_size = size
    resized = type(tower).from_pretrained(None, config=config, state_dict=state, dtype=dtype)
    return resized.requires_grad_(False)


class Encoder:
    """Runs a tower as far as `layer`. It takes the tower over and deletes the rest."""

    def __init__(self, tower: Any, image_processor: Any, layer: int, shuffle: int = 1) -> None:
        self.num_tokens, self._shuffle = num_patches(tower) // shuffle**2, PixelShuffle(shuffle)
        self.shape = (self.num_tokens, tower.config.hidden_size * shuffle**2)
        self.dtype, self.device = tower.dtype, tower.device
        self.tower, self._image_processor = tower, image_processor
        self._layers = layer_stack(tower)
        del self._layers[layer:]
        use_onednn(tower)
        greys = Image.linear_gradient("L").convert("RGB")  # Row n has the value n.
        levels = image_processor(greys, do_resize=False)["pixel_values"][0][:, :, 0]
        self._levels = torch.from_numpy(levels.copy()).to(self.device)  # [3, 256]

    def resize(self, image: Image.Image) -> np.ndarray:
        """[size, size, 3] bytes. This is all that a reading thread does, and holds no lock."""
        size = self.tower.config.image_size
        return np.asarray(image.resize((size, size), self._image_processor.resample))

    def normalise(self, resized: Sequence[np.ndarray]) -> Tensor:
        """[images, 3, size, size], on the device and exactly as the image processor gives it."""
        values = torch.from_numpy(np.stack(resized)).to(self.device).int()
        channels = torch.arange(3, device=self.device)
        # Channels stay last in memory, so that the tower's tokens come out contiguous.
        return self._levels.to(self.dtype)[channels, values].permute(0, 3, 1, 2)

    @torch.no_grad()
    def encode(self, resized: Sequence[np.ndarray]) -> Tensor:
        """[images, tokens, width]"""
        return self.run(self.normalise(resized))

    def unfreeze(self) -> None:
        """Only the weights that the features depend on, so that each always has a gradient."""
        self.tower.float().requires_grad_(True)
        self.dtype, size = torch.float32, self.tower.config.image_size
        weights = list(self.tower.parameters())
        features = self.run(torch.zeros(1, 3, size, size, device=self.device))
        gradients = torch.autograd.grad(features.sum(), weights, allow_unused=True)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is not None)

    def run(self, batch: Tensor) -> Tensor:
        # The tower's own output has been through a final norm, which Llava's features have not.
        outputs: list[Tensor] = []
        with self._layers[-1].register_forward_hook(lambda *call: outputs.append(call[-1])):
            self.tower(batch)
        return self._shuffle(outputs[0][:, -num_patches(self.tower) :])

    def fingerprint(self) -> str:
        """Equal for two encoders only if they give an image the same features."""
        config = self.tower.config.to_dict() | {"pixel_shuffle": self._shuffle.factor}
        for irrelevant in ("_name_or_path", "architectures", "dtype"):
            config.pop(irrelevant, None)
        ramp = Image.linear_gradient("L").rotate(30).convert("RGB")  # Shows the preprocessing.
        digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True, default=str).encode())
        digest.update(self._image_processor(ramp)["pixel_values"][0].tobytes())
        for name, weight in sorted(self.tower.named_parameters()):
            if not name.startswith("pooler."):
                digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()
