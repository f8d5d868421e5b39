"""Which named part each weight belongs to."""

from collections import defaultdict

from torch import nn

from vlgraft.model.graft import Graft


def parts_of(graft: Graft) -> dict[nn.Parameter, list[str]]:
    """The narrowest comes first. A tied head is in `embeddings`, `head` and `language`."""
    language = graft.language
    modules = {
        "projector": [graft.projector],
        "encoder": [graft.tower],
        "soft_prompts": [graft.soft_prompts],
        "embeddings": [each for each in language.modules() if isinstance(each, nn.Embedding)],
        "head": [language.get_output_embeddings()],
        "norms": [each for each in language.modules() if "Norm" in type(each).__name__],
    }
    parts = defaultdict(list)
    for part, members in modules.items():
        for module in filter(None, members):
            for weight in module.parameters():
                parts[weight].append(part)
    for name, weight in language.named_parameters():
        parts[weight].append("lora" if ".lora_" in name else "language")
    return dict(parts)
