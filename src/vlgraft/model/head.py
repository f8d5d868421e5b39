"""How a language model turns hidden states into logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlgraft.model.compare import agree
from vlgraft.model.onednn import linear


class Head(NamedTuple):
    weight: Tensor  # [vocabulary, width]
    bias: Tensor | None = None
    scale: float = 1.0  # Granite divides its logits.
    cap: float | None = None  # Gemma 2 squashes them.

    def logits(self, hidden: Tensor) -> Tensor:
        """In fp32, whatever the precision of the product."""
        logits = linear(hidden, self.weight).float()
        if self.bias is not None:
            logits = logits + self.bias
        if self.scale != 1:
            logits = logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


@torch.no_grad()
def find_head(model: Any) -> Head:
    """Measures the scale, which each architecture keeps under another name."""
    layer, cap = (
        model.get_output_embeddings(),
        getattr(model.config, "final_logit_softcapping", None),
    )
    token_ids = torch.arange(4, device=model.device)[None]
    embeddings = model.get_input_embeddings()(token_ids)
    hidden = model.base_model(inputs_embeds=embeddings, use_cache=False)[0]
    expected = model(token_ids, use_cache=False).logits.float()
    head = Head(layer.weight, layer.bias, cap=cap)
    scale = float(expected.norm() / head.logits(hidden).norm())
    # No model both scales and caps, and rounding alone moves the ratio a little.
    if not cap and abs(scale - 1) > max(1e-3, torch.finfo(model.dtype).eps):
        head = head._replace(scale=scale)
    if not agree(head.logits(hidden), expected, model.dtype):
        raise ValueError("its head is more than one matrix")
    return head
