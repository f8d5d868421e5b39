# `vlgraft run NAME` runs one in runs/NAME. Each changes params.yaml, or what it `extends`: another
# experiment, or the `defaults`.

text-pretrain:
  about: A tiny Llama from scratch on Python's standard library, with its own tokenizer and SophiaG
  extends: defaults
  set:
    model.vision: null
    model.from_scratch: true
    model.config:
      {hidden_size: 128, intermediate_size: 384, num_hidden_layers: 3, num_attention_heads: 4,
       num_key_value_heads: 4, initializer_range: 0.02}
    model.train_tokenizer:
      vocab_size: 2048
      reserved: ["    ", "        ", "            ", def, class, return, import, if, else, for, self]
    data.generator: demo/stdlib.py
    data.finetune.source: demo/data/stdlib.jsonl
    data.max_length: 128
    finetune.optimizer: sophia
    finetune.lr: 0.001
    finetune.weight_decay: 0.1
    finetune.batch_size: 16
    finetune.budget: 6e5 tokens
    finetune.warmup: 0.1
    finetune.validation: {rows: 64, at_start: true}
    hardware.pack_length: 512

domain-text:
  about: GPT-2's norms and embeddings learn Python's reference manual, on overlapping windows
  extends: defaults
  set:
    model.vision: null
    model.language: openai-community/gpt2
    data.generator: demo/manual.py
    data.finetune.source: demo/data/manual.jsonl
    data.max_length: 128
    data.overlap: 32
    finetune.parts: [norms, embeddings, head]
    finetune.lr: 0.005
    finetune.part_lr: {embeddings: 0.0005, head: 0.0005}
    finetune.schedule: one_cycle
    finetune.warmup: 0.3
    finetune.batch_size: 8
    finetune.budget: 20 steps
    finetune.validation: {rows: 16, every_steps: 10, at_start: true, samples: 0}

hard-focus:
  about: Digits with a fifth of the labels wrong, and `dro` to find them (see row_weights.csv)
  extends: defaults
  set:
    model.image_size: 32
    model.vision_layer: 4
    model.from_scratch: true
    model.config:
      {hidden_size: 64, intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 2,
       num_key_value_heads: 2}
    model.train_tokenizer.vocab_size: 300
    data.generator: demo/mislabelled.py
    data.finetune.source: demo/data/mislabelled.jsonl
    data.test.source: demo/data/clean.jsonl
    finetune.objective: dro
    finetune.lr: 0.002
    finetune.budget: 8 epochs
    evaluate.max_new_tokens: 4

persona-prompts:
  about: Four soft prompts on a frozen DistilGPT-2, and a learned choice among them
  extends: defaults
  set:
    model.vision: null
    model.language: distilbert/distilgpt2
    model.soft_prompts: 4
    data.generator: demo/personas.py
    data.finetune.source: demo/data/personas.jsonl
    data.test.source: demo/data/personas_test.jsonl
    finetune.lr: 0.03
    finetune.batch_size: 4
    finetune.budget: 100 steps
    evaluate.max_new_tokens: 16

profile:
  about: Three fine-tuning steps of this workspace's settings under torch.profiler
  set:
    data.pretrain.source: null
    finetune.profile_steps: 3

pretrain-sweep:
  about: Sobol with pruning over the projector stage's rate, batch, positions and embeddings
  until: pretrain
  set:
    pretrain.budget: 12000 tokens
    pretrain.validation: {rows: 24, samples: 0}
  sweep:
    sampler: sobol
    trials: 8
    prune: true
    start: [{pretrain.lr: 0.005, pretrain.batch_size: 12, model.patch_positions: none}]
    space:
      pretrain.lr: {low: 3e-4, high: 3e-2, log: true}
      pretrain.batch_size: {low: 6, high: 24}
      model.patch_positions: [none, xy, each]
      pretrain.parts: [[projector], [projector, embeddings]]

learning-rate-grid:
  about: The fine-tuning rate against that of the embeddings
  set:
    finetune.parts: [projector, lora, embeddings]
    finetune.budget: 20 steps
    finetune.validation: {rows: 60, every_steps: 20, samples: 0}
  sweep:
    sampler: grid
    space:
      finetune.lr: [3e-4, 1e-3]
      finetune.part_lr.embeddings: [3e-5, 2e-4]

schedule-free-sweep:
  about: TPE over schedule-free AdamW's rate and warm-up
  set:
    finetune.optimizer: schedule_free
    finetune.budget: 20 steps
    finetune.validation: {rows: 60, every_steps: 5, samples: 0}
  sweep:
    sampler: tpe
    trials: 6
    prune: true
    space:
      finetune.lr: {low: 2e-4, high: 1e-2, log: true}
      finetune.warmup: {low: 0.0, high: 0.3}

efficiency-grid:
  about: Speed and memory by optimizer, batch size, checkpointing and tokens in a pass
  set:
    finetune.budget: 4000 tokens
    finetune.validation: {rows: 12, every_steps: 99, samples: 0}
  sweep:
    sampler: grid
    space:
      finetune.optimizer: [adamw, adafactor]
      finetune.batch_size: [12, 24]
      hardware.gradient_checkpointing: [false, true]
      hardware.pack_length: [128, 1024]  # Shorter packs mean more accumulation.

# The two full-size recipes need GPUs and hundreds of GB of disk. Neither has been run in full.

llava-1.5:
  about: LLaVA-1.5's LoRA recipe for CLIP-L/336 and Vicuna-7B, on its later public data
  extends: defaults
  set:
    model.vision: openai/clip-vit-large-patch14-336
    model.language: lmsys/vicuna-7b-v1.5
    data.pretrain.source: lmms-lab/LLaVA-ReCap-558K
    data.finetune.source: lmms-lab/LLaVA-NeXT-Data
    pretrain.batch_size: 256
    finetune.batch_size: 128
    finetune.budget: 1 epoch
    finetune.part_lr: {projector: 2e-5}
    finetune.lora: {rank: 128, alpha: 256, dropout: 0.05}
    hardware.gradient_checkpointing: true

small-vlm:
  about: SigLIP 2 and Qwen2.5-0.5B, trained whole on the same data, with 144 tokens for an image
  extends: defaults
  set:
    model.vision: google/siglip2-base-patch16-384
    model.language: Qwen/Qwen2.5-0.5B-Instruct
    model.pixel_shuffle: 2
    data.pretrain.source: lmms-lab/LLaVA-ReCap-558K
    data.finetune.source: lmms-lab/LLaVA-NeXT-Data
    pretrain.batch_size: 256
    finetune.parts: [projector, language, encoder]
    finetune.lr: 2e-5
    finetune.part_lr: {encoder: 2e-6}
    finetune.batch_size: 128
    finetune.budget: 1 epoch
    finetune.validation.rows: 1000
