"""The Hugging Face Trainer and TRL's SFTTrainer, each with PEFT and tuned as far as they allow.

`training.py` runs this once to try a peer's batch sizes, and again to time the fastest on an epoch.
"""

import gc
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import psutil
import torch
import transformers as hf
from datasets import Dataset
from PIL import Image

from benchmarks.cases import CASES, Case
from benchmarks.fixtures import DOCUMENT_TOKENS
from vlgraft.data.image_lines import FLATTEN_IMAGES
from vlgraft.model.device import DTYPES, peak_memory_gb, resolve_precision

ON_GPU = torch.cuda.is_available()
HAS_TORCHVISION = hf.utils.is_torchvision_available()
ADAPTED = r"(?!.*vision_tower).*\.(q|k|v|o|gate|up|down)_proj"
UNSCORED = -100


class Clock(hf.TrainerCallback):
    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.marks.append(time.time())

    on_step_end = on_train_begin


def build_model(folder: Path, case: Case) -> tuple[Any, Any]:
    """Frozen weights have 16 bits on a GPU and trained ones 32, as in vlgraft."""
    is_whole = "language" in case.work.parts
    dtype = torch.float32 if is_whole else DTYPES[resolve_precision("auto")]
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "language", dtype=dtype)
    model.config.use_cache = False
    processor = hf.AutoTokenizer.from_pretrained(folder / "language")
    if case.work.has_images:
        model, processor = _as_llava(folder / "vision", model, processor)
    model.requires_grad_(is_whole)
    projector = model.model.multi_modal_projector if case.work.has_images else torch.nn.Module()
    if "lora" in case.work.parts:
        model = with_adapters(model, case.settings.lora)
    projector.float().requires_grad_(True)
    return model, processor


def with_adapters(model: Any, lora: Any) -> Any:
    config = peft.LoraConfig(
        "CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules=ADAPTED
    )
    return peft.get_peft_model(model, config)


def _as_llava(folder: Path, language: Any, tokenizer: Any) -> tuple[Any, Any]:
    """The encoder loses its last layer and its head, which stock Llava would run for nothing."""
    config = hf.AutoConfig.from_pretrained(folder, vision_use_head=False)
    config.num_hidden_layers, config.vision_use_head = config.num_hidden_layers - 1, False
    tower = hf.AutoModel.from_pretrained(folder, config=config, dtype=language.dtype)
    has_class_token = config.model_type == "clip_vision_model"
    strategy = {"vision_feature_select_strategy": "default" if has_class_token else "full"}
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    image_id = tokenizer.convert_tokens_to_ids("<image>")
    whole = hf.LlavaConfig(
        vision_config=config,
        text_config=language.config,
        image_token_index=image_id,
        vision_feature_layer=-1,
        **strategy,
    )
    with torch.device("meta"):
        llava = hf.LlavaForConditionalGeneration(whole)
    llava.model.vision_tower, llava.model.language_model = tower, language.model
    llava.model.multi_modal_projector = type(llava.model.multi_modal_projector)(whole)
    llava.lm_head = language.lm_head
    square = dict.fromkeys(("height", "width"), config.image_size)
    processor = hf.LlavaProcessor(
        (hf.SiglipImageProcessor if HAS_TORCHVISION else hf.SiglipImageProcessorPil)(size=square),
        tokenizer,
        config.patch_size,
        chat_template=FLATTEN_IMAGES + tokenizer.chat_template,
        num_additional_image_tokens=int(has_class_token),
        **strategy,
    )
    return llava, processor


def chat_row(row: dict[str, str]) -> dict[str, Any]:
    """In TRL's form. Its length in words is enough to group by."""
    if "text" in row:
        return row | {"length": DOCUMENT_TOKENS}
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
        "length": len(f"{row['question']} {row['answer']}".split()),
    } | ({"image": row["image"]} if "image" in row else {})


def collate(processor: Any, rows: Sequence[Any], whole_logits: bool, multiple: int) -> Any:
    """For the Trainer. Without Liger's fused loss, logits start at the first target."""
    tokenizer = getattr(processor, "tokenizer", processor)
    padding = {"padding": True, "padding_side": "right", "pad_to_multiple_of": multiple}
    if "text" in rows[0]:
        batch = tokenizer([x["text"] + tokenizer.eos_token for x in rows], return_tensors="pt")
        return {"input_ids": batch.input_ids, "labels": batch.input_ids}
    images = [Image.open(row["image"]).convert("RGB") for row in rows if "image" in row]
    answers = [row["completion"][0]["content"] + tokenizer.eos_token for row in rows]
    chats = [
        [{"role": "user", "content": "<image>" * bool(images) + x["prompt"][0]["content"]}]
        for x in rows
    ]
    prompts = processor.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    pictures = {"images": images} if images else {}
    batch = dict(processor(text=texts, **pictures, **padding, return_tensors="pt"))
    ends, places = batch["attention_mask"].sum(1), torch.arange(batch["input_ids"].shape[1])
    starts = ends - torch.tensor([len(ids) for ids in tokenizer(answers).input_ids])
    is_target = (places >= starts[:, None]) & (places < ends[:, None])
    batch["labels"] = batch["input_ids"].where(is_target, UNSCORED)
    del batch[
        "attention_mask"
    ]  # Padding comes last, so plain causal attention is right, and faster.
    if not whole_logits:
        batch["labels"] = batch["labels"][:, (int(starts.min()) - 1) // multiple * multiple :]
        batch["logits_to_keep"] = batch["labels"].shape[1]
    return batch


def train(
    peer: str, model: Any, processor: Any, rows: Sequence[Any], micro_batch: int, **options: Any
) -> Clock:
    """`peer` is `trainer` or `trl`, followed by any of `+liger`, `+compile` and `+flat`."""
    kind, *extras = peer.split("+")
    workers = min(12, (os.cpu_count() or 1) - 2) if ON_GPU else 0
    shared = {
        "per_device_train_batch_size": micro_batch,
        "train_sampling_strategy": "sequential",  # `grouped` has put the rows in order.
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "optim": "adamw_torch_fused",
        "gradient_checkpointing": False,
        "dataloader_num_workers": workers,
        "dataloader_persistent_workers": bool(workers),
        "use_liger_kernel": "liger" in extras,
        "torch_compile": "compile" in extras,
        "remove_unused_columns": False,
        "disable_tqdm": True,
        "report_to": "none",
        "logging_strategy": "no",
        "logging_nan_inf_filter": False,  # It would wait for the GPU after every batch.
        "save_strategy": "no",
    } | options
    dataset, clock = Dataset.from_list([chat_row(row) for row in rows]), Clock()
    with tempfile.TemporaryDirectory() as folder:
        if kind == "trainer":
            is_fused, multiple = "liger" in extras, 64 if "compile" in extras else 1
            collator = partial(collate, processor, whole_logits=is_fused, multiple=multiple)
            trainer = hf.Trainer(model, hf.TrainingArguments(folder, **shared), collator, dataset)
        else:
            import trl

            if "image" in rows[0]:
                from datasets import Image as ImageColumn

                dataset = dataset.cast_column("image", ImageColumn())
            if flat := "flat" in extras:  # A batch as one row with no padding: for text only.
                has_flash = hf.utils.is_flash_attn_2_available()
                model.set_attn_implementation(
                    "flash_attention_2" if has_flash else "flex_attention"
                )
            config = trl.SFTConfig(folder, max_length=None, padding_free=flat, **shared)
            trainer = trl.SFTTrainer(model, config, None, dataset, processing_class=processor)
        trainer.remove_callback(hf.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    return clock


def grouped(rows: list[Any], size: int, num_rows: int) -> list[Any]:
    """Batches of neighbours by length, in a random order. The Trainer's own sampler comes near
    that only in a long epoch. Fewer than all rows are drawn evenly from the short to the long."""
    ordered = sorted(rows, key=lambda row: chat_row(row)["length"])
    stride = len(rows) // num_rows * size
    starts = range(stride // size // 2 * size, len(rows), stride)
    batches = [ordered[start : start + size] for start in starts]
    random.Random(0).shuffle(batches)
    return [row for batch in batches for row in batch]


def try_batch_sizes(peer: str, model: Any, processor: Any, rows: list[Any], case: Case) -> Any:
    """Tokens for each second at each size, from the largest that fits downwards."""
    step, rates = case.settings.batch_size, dict[int, float]()
    for size in [step // 2**n for n in range(6)] if ON_GPU else [4, 2, 1]:
        # A CPU has time for one batch of middling rows.
        sample = grouped(rows, size, min(len(rows), 4 * step)) if ON_GPU else grouped(rows, 4, 4)
        passes = 2 if ON_GPU or not rates else 1  # The first meets new shapes and new memory.
        options = {"gradient_accumulation_steps": step // size, "num_train_epochs": passes}
        try:
            marks = train(peer, model, processor, sample, size, **options).marks
            seconds = marks[-1] - marks[-1 - (len(marks) - 1) // passes]
            rates[size] = sum(chat_row(row)["length"] + case.patches for row in sample) / seconds
        except torch.OutOfMemoryError:
            model.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
        if len(rates) == (1 if "compile" in peer else 3):  # Each size would compile for minutes.
            break
    return rates


def time_epoch(
    peer: str, model: Any, processor: Any, rows: list[Any], case: Case, size: int
) -> Any:
    """A peer keeps nothing of its images, so on a GPU its second epoch stands for the first.

    That leaves out all that it spends on compiling and on new shapes.
    """
    options = {"gradient_accumulation_steps": case.settings.batch_size // size}
    options |= {"num_train_epochs": 2 if ON_GPU else 1, "learning_rate": case.settings.lr}
    marks = train(peer, model, processor, grouped(rows, size, len(rows)), size, **options).marks
    first, last = marks[case.steps_in_epoch] - marks[0], marks[-1] - marks[-1 - case.steps_in_epoch]
    return {
        "rows_per_second": round(len(rows) / min(first, last), 3),
        "compile_seconds": round(max(0, first - last), 1),
        "startup_seconds": round(marks[0] - psutil.Process().create_time(), 1),
        "peak_memory_gb": peak_memory_gb(),
    }


def main(name: str, peer: str, folder: str, rows_file: str, size: str = "") -> None:
    case = next(each for each in CASES if each.name == name)
    rows = [json.loads(line) for line in Path(rows_file).read_text().splitlines()]
    work: Any = partial(time_epoch, size=int(size)) if size else try_batch_sizes
    print(json.dumps(work(peer, *build_model(Path(folder), case), rows, case)))


if __name__ == "__main__":
    main(*sys.argv[1:])
