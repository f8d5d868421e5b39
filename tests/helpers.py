"""Short ways from a few rows to a prepared dataset and a loaded model, through the real code."""

import torch
from datasets import load_from_disk

import tiny
from vlgraft.config.data import SourceSettings
from vlgraft.config.hardware import Hardware
from vlgraft.config.model import Design
from vlgraft.config.pretrained import BaseModels, Pretrained
from vlgraft.config.schema import Settings
from vlgraft.config.training import Lora, TrainSettings
from vlgraft.data.encode import RowEncoder
from vlgraft.data.reading import SourceReader
from vlgraft.data.records import Rejection
from vlgraft.data.rows import writing_rows
from vlgraft.data.tally import Tally
from vlgraft.data.template import load_tokenizer
from vlgraft.data.tokenizing import tokenize
from vlgraft.evaluation.asking import Subjects
from vlgraft.evaluation.responder import Cache
from vlgraft.evaluation.scoring import evaluate
from vlgraft.model.bundle import save_bundle
from vlgraft.model.device import local_device
from vlgraft.model.export import export_bundle
from vlgraft.model.graft import Graft
from vlgraft.model.lora import add_adapter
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
PERSONAS = ["I like red and I like teal too.", "I like red and I like blue too.", "Count to 9."]
PERSONA_ROWS = [
    row | {"system": PERSONAS[index % 3]}
    for index, row in enumerate(
        [*MIXED_ROWS, tiny.row("What?", "red red ", image="c.png"), tiny.row("What?", "teal teal ")]
    )
]


def local(folder, trust_remote_code=False):
    return Pretrained(str(folder), "local", trust_remote_code)


def base_models(
    folder,
    language="llama",
    vision="siglip",
    image_size=None,
    layer=-2,
    design=None,
    **language_options,
):
    return BaseModels(
        vision and local(tiny.vision_model(folder / "vision", vision)),
        local(tiny.language_model(folder / "language", language, **language_options)),
        image_size,
        layer,
        Design(**design or {}),
    )


def new_graft(models, precision="fp32", lora=True, dropout=0):
    graft = Graft.from_base_models(models, precision, local_device())
    if lora:
        graft.adapter = add_adapter(graft.language, Lora(rank=4, alpha=8, dropout=dropout), seed=0)
        with torch.no_grad():  # B starts at 0, which would leave A with no gradient to compare.
            for name, weight in graft.language.named_parameters():
                if "lora_B" in name:
                    weight.normal_(std=0.05)
    return graft


class Read:
    """A source, and all of its records in memory."""

    def __init__(self, location, cache, stage="finetune", settings=None, **options):
        reader = SourceReader(settings or Settings(), cache)
        self.source = source = reader.read(stage, SourceSettings(source=str(location), **options))
        selections = source.selections(source.catalog.in_sample)
        self.loaded = [each for selection in selections for each in source.load(selection)]
        self.records = [each for each, _ in self.loaded if not isinstance(each, Rejection)]
        self.rejections = [each for each, _ in self.loaded if isinstance(each, Rejection)]

    def texts(self):
        return [[turn.text for turn in record.turns] for record in self.records]


def three_pictures(folder):
    for seed, image in enumerate(("a.png", "b.png", "c.png")):
        if not (folder / image).exists():
            tiny.picture(folder / image, seed, list(tiny.COLOURS.values())[seed])


def read(folder, rows, name="rows", **options):
    three_pictures(folder)
    return Read(tiny.jsonl(folder / f"{name}.jsonl", rows), folder / "cache", **options)


def row_encoder(folder, max_length=512, num_image_tokens=4, **tokenizer_options):
    tiny.tokenizer(**tokenizer_options).save_pretrained(folder / "words")
    tokenizer = load_tokenizer(local(folder / "words"), bool(num_image_tokens))
    return RowEncoder(tokenizer, num_image_tokens, max_length)


def prepared(folder, graft, rows=MIXED_ROWS, max_length=256):
    source, tally = read(folder, rows).source, Tally()
    encoder = RowEncoder(graft.tokenizer, graft.base_models.num_image_tokens(), max_length)
    results = tokenize(source, source.catalog.in_sample, encoder, Settings(), tally, True)
    with_own_name = folder / f"prepared_{len(list(folder.glob('prepared_*')))}"
    with writing_rows(with_own_name) as writer:
        writer.write(row for _, row in results)
    assert not tally.rejections
    return load_from_disk(with_own_name)


def new_training(folder, graft, rows=MIXED_ROWS, hardware=None, seed=0, progress=None, **settings):
    settings = TrainSettings(**{"batch_size": 4, "budget": "3 steps"} | settings)
    dataset = prepared(folder, graft, rows)
    hardware = hardware or Hardware()
    return Training(graft, dataset, settings, hardware, seed, folder / "features", progress)


def trained(*arguments, **options):
    """Trains the graft in place, and returns the results of its steps."""
    return list(new_training(*arguments, **options).run())


def scored(folder, dataset, settings=None, **subjects):
    """The flat scores and the predictions of the export in that folder."""
    subjects, cache = Subjects(folder / "export", **subjects), Cache(folder / "features", 1)
    results, predictions = evaluate(subjects, {"test": dataset}, settings or Settings(), cache)
    return results.flat(), predictions


def exported(folder, graft):
    save_bundle(graft, folder / "bundle")
    export_bundle(folder / "bundle", folder / "export", local_device())
    return folder / "export"


def trainable(graft):
    parts = filter(None, (graft.projector, graft.language))
    named = [each for part in parts for each in part.named_parameters()]
    return {name: weight for name, weight in named if weight.requires_grad}
