# @package _global_
# A plain torch module on a plain dataset.
defaults:
  - override /backend: lightning
model: {_target_: stranger_torch.Net}
dataset: {_target_: stranger.Rows}
schedule: {steps: 12, batch_size: 16}
optimizer: {lr: 1e-2}
log: {every: 1}
