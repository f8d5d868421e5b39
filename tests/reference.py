"""The loss of stock transformers and PEFT, one row at a time. It calls nothing in vlgraft."""

import numpy as np
import peft
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM


class RowByRow:
    """Loads the base models anew, and copies only the graft's trained weights."""

    def __init__(self, graft, dtype=torch.float32, whole=False):
        """If `whole`, every weight of the encoder and the language model has a gradient."""
        models = graft.base_models
        self.device, self.dtype = graft.language.device, dtype
        self.layer = models.requested_layer
        tower = AutoModel.from_pretrained(models.vision.source, dtype=dtype)
        self.tower = getattr(tower, "vision_model", tower).to(self.device).requires_grad_(whole)
        self.language = AutoModelForCausalLM.from_pretrained(
            models.language.source, attn_implementation="eager", dtype=dtype
        ).requires_grad_(whole)
        self.language.config.final_logit_softcapping = None  # As stock Llava runs Gemma 2.
        if graft.adapter is not None:
            config = peft.LoraConfig(
                r=4, lora_alpha=8, target_modules="all-linear", exclude_modules=["router"]
            )
            peft.get_peft_model(self.language, config)
            adapters = {k: v for k, v in graft.language.state_dict().items() if "lora_" in k}
            assert not self.language.load_state_dict(adapters, strict=False).unexpected_keys
        self.language.to(self.device).eval()
        self.projector = {k: v.clone() for k, v in graft.projector.state_dict().items()}
        self.trainable = {k: v.requires_grad_() for k, v in self.projector.items() if "linear" in k}
        self.trainable |= {k: v for k, v in self.language.named_parameters() if v.requires_grad}

    def loss(self, rows):
        total = sum(self.summed_loss(row) for row in rows)
        return total / sum(answer.end - answer.start for row in rows for answer in row.answers)

    def summed_loss(self, row):
        logits, targets, _ = self.predictions(row)
        return F.cross_entropy(logits, targets, reduction="sum")

    def predictions(self, row, prompt=None):
        """The logits that predict each target, the targets, and the places of those logits."""
        (token_ids,), images = row.sequences, iter(row.images)
        pieces, labels = ([], []) if prompt is None else ([prompt], [-100] * len(prompt))
        for place, token in enumerate(token_ids):
            if token < 0:
                pieces.append(self.embed_image(next(images).path))
            else:
                ids = torch.tensor([token], device=self.device)
                pieces.append(self.language.get_input_embeddings()(ids))
            is_target = any(answer.start <= place < answer.end for answer in row.answers)
            labels += [token if is_target else -100] * len(pieces[-1])
        logits = self.language(inputs_embeds=torch.cat(pieces)[None]).logits[0].float()
        targets = torch.tensor(labels[1:], device=self.device)
        places = (targets >= 0).nonzero()[:, 0]
        return logits[places], targets[places], places

    def embed_image(self, path):
        pixels = np.asarray(Image.open(path).resize((32, 32), Image.Resampling.BICUBIC)) / 255
        pixels = torch.tensor((pixels - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).permute(2, 0, 1)
        output = self.tower(pixels[None].to(self.device, self.dtype), output_hidden_states=True)
        weights = self.projector
        hidden = (output.hidden_states[self.layer][0, -16:] - weights["mean"]) / weights["std"]
        hidden = F.gelu(F.linear(hidden, weights["linear_1.weight"], weights["linear_1.bias"]))
        return F.linear(hidden, weights["linear_2.weight"], weights["linear_2.bias"]).to(self.dtype)
