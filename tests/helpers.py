"""Short ways from a few rows to a prepared dataset and a loaded model, through the real code."""

import torch
from datasets import load_from_disk

import tiny
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Hardware, Lora, Source, TrainSettings
from vlgraft.data.digests import DigestCache
from vlgraft.data.encode import RowEncoder
from vlgraft.data.rows import write_rows
from vlgraft.data.sources import read_source
from vlgraft.model.device import local_device
from vlgraft.model.graft import Graft
from vlgraft.model.lora import add_adapter
from vlgraft.model.vision import num_patches
from vlgraft.train.session import Training

# Shared images and questions, a repeated row, several turns, two images, and no image.
MIXED_ROWS = [
    tiny.row("<image>\nWhat colour is it?", "red", image="a.png"),
    tiny.row("<image>\nWhat colour is it?", "red", image="a.png"),
    tiny.row("<image>\nWhat colour is it?", "red or teal", image="a.png"),
    tiny.row("<image>\nIs it red?", "yes", "Is it blue?", "no", image="a.png"),
    tiny.row("Describe the picture.\n<image>", "A green square.", image="b.png"),
    tiny.row("Is <image> one colour or <image>?", "no", image=["a.png", "b.png"]),
    tiny.row("What is the answer?", "the answer is 4 2"),
]


def local(folder, trust_remote_code=False):
    return Pretrained(str(folder), "local", trust_remote_code)


def base_models(
    folder, language="llama", vision="siglip", image_size=None, layer=-2, **language_options
):
    return BaseModels(
        local(tiny.vision_model(folder / "vision", vision)),
        local(tiny.language_model(folder / "language", language, **language_options)),
        image_size,
        layer,
    )


def new_graft(models, precision="fp32", lora=True):
    graft = Graft.from_base_models(models, precision, local_device())
    if lora:
        graft.adapter = add_adapter(graft.language, Lora(rank=4, alpha=8), seed=0)
        with torch.no_grad():  # B starts at 0, which would leave A with no gradient to compare.
            for name, weight in graft.language.named_parameters():
                if "lora_B" in name:
                    weight.normal_(std=0.05)
    return graft


def read(folder, rows, name="rows"):
    for seed, image in enumerate(("a.png", "b.png", "c.png")):
        tiny.picture(folder / image, seed, list(tiny.COLOURS.values())[seed])
    source = Source(source=str(tiny.jsonl(folder / f"{name}.jsonl", rows)))
    return read_source("finetune", source, DigestCache(folder / "digests"))


def prepared(folder, graft, rows=MIXED_ROWS):
    source = read(folder, rows)
    assert not source.rejections
    encoder = RowEncoder(graft.tokenizer, num_patches(graft.tower), 256)
    encoded = [encoder.encode(each, source.images_of(each))[0] for each in source.records]
    with_own_name = folder / f"prepared_{len(list(folder.glob('prepared_*')))}"
    write_rows(encoded, with_own_name)
    return load_from_disk(with_own_name)


def trained(folder, graft, rows=MIXED_ROWS, hardware=None, seed=0, **settings):
    """Trains the graft in place, and returns the results of its steps."""
    settings = TrainSettings(**{"batch_size": 4, "budget": "3 steps"} | settings)
    dataset = prepared(folder, graft, rows)
    training = Training(graft, dataset, settings, hardware or Hardware(), seed, folder / "features")
    return list(training.run())


def trainable(graft):
    named = [*graft.projector.named_parameters(), *graft.language.named_parameters()]
    return {name: weight for name, weight in named if weight.requires_grad}
