# @package _global_
defaults:
  - override /model: splice_cnn
  - override /dataset: genome_fly
  - override /schedule: warmup_cosine

model: {width: 16}
dataset: {window: 250, max_context: 400, background: 0.15}
schedule: {steps: 2500, batch_size: 16}
optimizer: {lr: 1e-2, weight_decay: 0.1, clip: 1.0, no_decay: ["*.bias"]}
