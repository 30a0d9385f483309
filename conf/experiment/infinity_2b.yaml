# @package _global_
# The released 2B Infinity, in its first stage, at 256 pixels: 2,204,564,032 parameters.
#   python -m platform +experiment=infinity_2b dataset.root=RECORDS model.tokenizer_from=TOKENIZER \
#       backend.nodes=8 backend.devices=8 backend.microbatches=4
# Not run at this size.
defaults:
  - override /model: infinity_published
  - override /dataset: infinity_records
  - override /optimizer: infinity

main_metrics: [eval/bit_accuracy, eval/loss]
dataset: {image_size: 256, val_fraction: 0.001, workers: 2}
# The original's data is private, and its size is not given.
declared:
  facts: {image_size: ["${dataset.image_size}", "${dataset.image_size}"], channels: 3}
backend: {precision: bf16, sharding: fsdp, activation_checkpointing: true}
schedule: {steps: 150000, batch_size: 4096}
optimizer: {lr: 6e-5}
eval: {every: 5000, samples: 4096}
checkpoint: {every: 1000}
