"""Tiny random models, tokenizers and data files, saved as the real ones are."""

import json

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = [
    "What colour is it? Is it red, green, blue or teal? Describe the picture. yes no",
    "user assistant system A square of one colour. the answer is 0 1 2 3 4 5 6 7 8 9",
]
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
DECODER = SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
ENCODER = SIZES | {"num_hidden_layers": 3, "image_size": 32, "patch_size": 8}
ALTERNATING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}

# Windows are shorter than an image, and caps are low, so that a mistake in either shows.
LANGUAGE_MODELS = {
    "llama": (hf.LlamaConfig, DECODER | {"tie_word_embeddings": True}),
    "qwen2": (hf.Qwen2Config, DECODER | ALTERNATING | {"use_sliding_window": True}),
    "qwen3": (hf.Qwen3Config, DECODER),
    "mistral": (hf.MistralConfig, DECODER | {"sliding_window": 6}),
    "gemma": (hf.GemmaConfig, DECODER),
    "gemma2": (
        hf.Gemma2Config,
        DECODER | ALTERNATING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    ),
    "gemma3": (hf.Gemma3TextConfig, DECODER | ALTERNATING),
    "phi": (hf.PhiConfig, SIZES | {"num_hidden_layers": 2, "qk_layernorm": True}),
    "phi3": (hf.Phi3Config, SIZES | {"num_hidden_layers": 2, "sliding_window": 6}),
    "phimoe": (hf.PhimoeConfig, DECODER | {"num_local_experts": 4}),
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 256}),
    "granite": (hf.GraniteConfig, DECODER | {"logits_scaling": 4.0, "tie_word_embeddings": True}),
    "lfm2": (hf.Lfm2Config, DECODER | {"layer_types": ["conv", "full_attention"]}),
    "mamba": (hf.MambaConfig, {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "rwkv": (hf.RwkvConfig, {"hidden_size": 32, "num_hidden_layers": 2}),
    "bloom": (hf.BloomConfig, {"hidden_size": 32, "n_layer": 2, "n_head": 2}),
}
TEXT_HALF = SIZES | {"num_hidden_layers": 1, "vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
VISION_MODELS = {
    "siglip": (hf.SiglipConfig, {"vision_config": ENCODER, "text_config": TEXT_HALF}),
    "clip": (hf.CLIPConfig, {"vision_config": ENCODER, "text_config": TEXT_HALF}),
    "dinov2": (hf.Dinov2Config, ENCODER),
    "vit": (hf.ViTConfig, ENCODER),
}


def tokenizer(kind="bytes", template=CHATML, adds_bos=False):
    """`bytes` works as GPT-2's tokenizer does, and `pieces` as SentencePiece does."""
    if kind == "bytes":
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n", "\t"]
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def language_model(folder, family="llama", words=None, spare_tokens=0, **overrides):
    words = words or tokenizer()
    config_class, options = LANGUAGE_MODELS[family]
    tokens = {
        "vocab_size": len(words) + spare_tokens,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    config = config_class(**options | tokens | overrides)
    _randomised(hf.AutoModelForCausalLM, config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def vision_model(folder, family="siglip"):
    config_class, options = VISION_MODELS[family]
    _randomised(hf.AutoModel, config_class(**options)).save_pretrained(folder)
    preprocessing = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4], "size": 32}
    if family in ("clip", "dinov2"):
        preprocessing |= {"do_center_crop": True, "crop_size": 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessing))
    return folder


def _randomised(auto_class, config):
    """Biases start at 0, gains at 1 and attention near uniform, all of which would hide faults."""
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight))
    return model


def picture(path, seed, colour=(128, 128, 128)):
    noise = np.random.default_rng(seed).integers(-30, 30, (24, 24, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + colour).astype(np.uint8)).save(path)
    return path


def row(*texts, image=None):
    turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(texts)]
    return {"conversations": turns} | ({"image": image} if image else {})


def jsonl(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def colour_data(folder, num_images=60):
    """Writes `captions.jsonl` and `questions.jsonl`, which only a look at the image can answer."""
    captions, questions = [], []
    for index in range(num_images):
        name, image = list(COLOURS)[index % 3], f"images/{index}.png"
        picture(folder / image, index, COLOURS[name])
        captions.append(row("<image>\nDescribe the picture.", f"A {name} square.", image=image))
        questions.append(row("<image>\nWhat colour is it?", name, image=image))
        questions.append(row("<image>\nIs it red?", "yes" if name == "red" else "no", image=image))
    return jsonl(folder / "captions.jsonl", captions), jsonl(folder / "questions.jsonl", questions)


def lmms_task(folder, name, rows, **options):
    """For lmms-eval. Each row has an `image` path, a `question` and an `answer`."""
    folder.mkdir(exist_ok=True)
    files = {"test": str(jsonl(folder / f"{name}.jsonl", rows))}
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in (task | options).items()]
    (folder / f"{name}.yaml").write_text("".join(lines) + "doc_to_visual: !function seen.visuals\n")
    code = "from PIL import Image\ndef visuals(row): return [Image.open(row['image'])]\n"
    (folder / "seen.py").write_text(code)
