# @package _global_
# A plain torch module on text.
defaults:
  - override /backend: lightning
  - override /dataset: text
model: {_target_: bigram.Bigram}
dataset: {length: 64}
schedule: {steps: 20, batch_size: 8}
optimizer: {lr: 5e-2}
log: {every: 1}
