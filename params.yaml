# The demo, sized for two CPU cores. `vlgraft init DIR --data FILE` writes settings for real work.
seed: 0

model:
  vision: google/siglip-base-patch16-224
  language: HuggingFaceTB/SmolLM2-135M-Instruct
  # Two shortcuts that suit tiny, simple images. Photos need null and -2.
  image_size: 32  # 4 tokens for an image instead of 196
  vision_layer: 4  # Of 12. Early layers see strokes and colours, and late ones see objects.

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
    max_rows: 180

pretrain:
  lr: 0.005
  batch_size: 12
  budget: 55 steps

finetune:
  lr: 0.001
  batch_size: 24
  budget: 45 steps
  lora:
    rank: 8
    alpha: 16

evaluate:
  max_new_tokens: 16
