# @package _global_
# Finetunes the released 2B Infinity by its authors' recipe, with 4 pictures for each of 8 devices.
#   python -m platform +experiment=infinity_finetune dataset.root=RECORDS init_from=infinity_2b_reg.pth \
#       model.tokenizer_from=infinity_vae_d32reg.pth backend.devices=8
# Not run at this size. The recipe's sizes 0.25M and 1M are dataset.image_size=512 and 1024.
defaults:
  - override /model: infinity_published
  - override /dataset: infinity_records
  - override /optimizer: infinity

main_metrics: [eval/bit_accuracy, eval/loss]
init_from: ???
dataset: {image_size: 256, workers: 8}
declared:
  examples: 10000  # A stand-in for your own data, so that `plan` can count the steps.
  facts: {image_size: ["${dataset.image_size}", "${dataset.image_size}"], channels: 3}
# As in the recipe, gradients and the optimizer are sharded, and weights are gathered once a step.
backend: {precision: bf16, sharding: fsdp, reshard: false, activation_checkpointing: true}
schedule: {steps: 100epochs, batch_size: 32}
# The rate is constant, and 6e-3 for every 256 pictures of the batch.
optimizer:
  lr: ${ratio:${schedule.batch_size},${ratio:256,6e-3}}
eval: {every: 1000, samples: 4096}
checkpoint: {every: 100}
