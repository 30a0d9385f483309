# @package _global_
# The 2B Infinity's tokenizer, in its first stage: 110,118,051 parameters and a discriminator.
#   python -m platform +experiment=infinity_tokenizer_256 dataset.root=OPENIMAGES backend.devices=8
# Not run at this size.
defaults:
  - override /model: infinity_tokenizer_published
  - override /dataset: image_folder

main_metrics: [eval/psnr]
dataset:
  image_size: 256
  resize: bicubic
  crop_area: null
  slide: true
  val_fraction: 0.001
  workers: 8
declared:
  facts: {image_size: ["${dataset.image_size}", "${dataset.image_size}"], channels: 3}
# Micro-batches would save memory too, but would change bit entropy and the critic's statistics.
backend: {activation_checkpointing: true}
schedule:
  steps: 500000
  batch_size: 256
  phases:
    alone: {length: 10%}
    adversarial: {length: rest, start: [critic]}
    slow: {length: 10%, knobs: {lr: 0.1, critic_lr: 0.1}}
optimizer:
  lr: 1e-4
  weight_decay: 0.01
  clip: 1.0
  updates:
    critic: {parameters: [critic], method: criticise, lr: 2e-4, weight_decay: 0.01, clip: 1.0}
eval: {every: 10000, samples: 5000}
checkpoint: {every: 10000}
