# The pipeline. Stages depend on the files that `snapshot` writes, rather than on the library,
# the data and the base models themselves, so this file is right wherever those are.
stages:
  snapshot:
    cmd: python -m stages.snapshot
    always_changed: true
    outs:
      - artifacts/snapshot:
          cache: false

  tokenizer:
    cmd: python -m stages.tokenizer
    deps:
      - stages/tokenizer.py
      - artifacts/snapshot/code/data.json
      - artifacts/snapshot/tokenizer.json  # What it is made from.
    outs:
      - artifacts/tokenizer

  prepare:
    foreach: [pretrain, finetune, test]
    do:
      cmd: python -m stages.prepare ${item}
      params: [seed, model, data]
      deps:
        - stages/prepare.py
        - artifacts/snapshot/code/config.json
        - artifacts/snapshot/code/data.json
        - artifacts/snapshot/models.json
        - artifacts/snapshot/sources.json
        - artifacts/tokenizer
      outs:
        - artifacts/prepare/${item}
        - reports/notes_${item}.json
        - reports/rejected_${item}.json
      metrics:
        - reports/prepare_${item}.json

  pretrain:
    cmd: python -m stages.pretrain
    params: [seed, model]
    deps:
      - stages/pretrain.py
      - stages/training.py
      - artifacts/snapshot/pretrain.json  # Its settings, less `checkpoint`.
      - artifacts/snapshot/code/config.json
      - artifacts/snapshot/code/data.json
      - artifacts/snapshot/code/model.json
      - artifacts/snapshot/code/train.json
      - artifacts/snapshot/models.json
      - artifacts/tokenizer
      - artifacts/prepare/pretrain
    outs:
      - artifacts/pretrain
      - reports/pretrain_details
      - reports/pretrain_steps.csv
    metrics:
      - reports/pretrain.json

  finetune:
    cmd: python -m stages.finetune
    params: [seed, model]
    deps:
      - stages/finetune.py
      - stages/training.py
      - artifacts/snapshot/finetune.json
      - artifacts/snapshot/code/config.json
      - artifacts/snapshot/code/data.json
      - artifacts/snapshot/code/model.json
      - artifacts/snapshot/code/train.json
      - artifacts/snapshot/models.json
      - artifacts/tokenizer
      - artifacts/prepare/finetune
      - artifacts/pretrain
    outs:
      - artifacts/finetune
      - reports/finetune_details
      - reports/finetune_steps.csv
    metrics:
      - reports/finetune.json

  merge:
    cmd: python -m stages.merge
    deps:
      - stages/merge.py
      - artifacts/snapshot/code/model.json
      - artifacts/finetune
    outs:
      - artifacts/merged
      - reports/merge.json

  evaluate:
    cmd: python -m stages.evaluate
    params: [seed, evaluate]
    deps:
      - stages/evaluate.py
      - artifacts/snapshot/code/config.json
      - artifacts/snapshot/code/data.json
      - artifacts/snapshot/code/model.json
      - artifacts/snapshot/code/evaluation.json
      - artifacts/snapshot/evaluate.json  # The baseline's revision, and any task files.
      - artifacts/prepare/test
      - artifacts/pretrain
      - artifacts/merged
      - reports/pretrain_steps.csv
      - reports/finetune_steps.csv
    outs:
      - reports/predictions.jsonl
      - reports/report.html
      - reports/scores.json
    metrics:
      - reports/evaluate.json

  # After `evaluate`, because the model card in it holds the scores.
  export:
    cmd: python -m stages.export
    deps:
      - stages/export.py
      - artifacts/snapshot/code/evaluation.json
      - artifacts/snapshot/settings.json
      - artifacts/merged
      - reports/merge.json
      - reports/prepare_pretrain.json
      - reports/prepare_finetune.json
      - reports/prepare_test.json
      - reports/scores.json
    outs:
      - artifacts/export
    metrics:
      - reports/export.json

  # With no outputs DVC never restores it, so results from the cache get their row in MLflow too.
  record:
    cmd: python -m stages.record
    deps:
      - artifacts/snapshot/settings.json
      - artifacts/snapshot/sources.json
      - reports/finetune.json
      - reports/evaluate.json
      - reports/export.json

plots:
  - reports/pretrain_steps.csv:
      x: step
      y: loss
  - reports/finetune_steps.csv:
      x: step
      y: loss
