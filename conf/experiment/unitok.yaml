# @package _global_
defaults:
  - override /model: unitok
  - override /dataset: twemoji
  - override /schedule: unitok
  - override /optimizer: unitok

schedule:
  steps: 600
  batch_size: 32
  phases:
    warmup: {length: 10%}
    alone: {length: 70%}
    ramp: {length: 5%}
optimizer:
  lr: 3e-3
  clip: 1.0
  updates: {disc: {lr: 2e-4}}
log: {every: 20}
