# @package _global_
defaults:
  - override /backend: lightning
  - override /model: infinity_tokenizer
  - override /dataset: twemoji
  - override /schedule: warmup_cosine

dataset: {augment: false, resize: lanczos}
schedule: {steps: 700, batch_size: 8}
optimizer: {lr: 3e-3, weight_decay: 0.01, clip: 1.0}
log: {every: 20}
