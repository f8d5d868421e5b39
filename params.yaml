# The demo, sized for two CPU cores. `vlgraft init DIR --data FILE` writes settings for real work.
seed: 0

model:
  vision: google/siglip-base-patch16-224
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  image_size: 32

data:
  generator: demo/digits.py  # Writes the two files below when they are missing.
  pretrain:
    source: demo/data/captions.jsonl
    images: null
  finetune:
    source: demo/data/questions.jsonl
    images: null
  test:
    source: null  # Held out from the fine-tuning data, by image.
    images: null
  holdout:
    max_rows: 210

pretrain:
  lr: 0.01
  batch_size: 8
  budget: 10 steps

finetune:
  lr: 0.001
  batch_size: 24
  budget: 10 steps
  lora:
    rank: 8
    alpha: 16

evaluate:
  max_new_tokens: 16
