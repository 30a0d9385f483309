# @package _global_
# One update, three phases.
model: {_target_: toy.Toy}
dataset: {_target_: toy.Points}
schedule:
  steps: 20
  batch_size: 16
  phases:
    warmup: {length: 20%, knobs: {lr: {from: 0.1, to: 1.0}}}
    main: {length: rest}
    finetune: {length: 40%, knobs: {lr: {shape: cosine, to: 0.1}, contrast: {to: 0.3}}}
optimizer: {lr: 1e-2, eps: 1e-4, weight_decay: 0.1, ema: 0.9}
log: {every: 1}
