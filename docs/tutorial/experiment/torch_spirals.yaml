# @package _global_
# A torch MLP on spirals.
defaults:
  - override /backend: lightning

main_metrics: [eval/accuracy, eval/loss]
model: {_target_: torch_mlp.Mlp, width: 64}
dataset: {_target_: spirals.Spirals}
schedule:
  steps: 400
  batch_size: 64
  phases:
    warmup: {length: 5%, knobs: {lr: {from: 0.0, to: 1.0}}}
    train: {length: rest}
    finetune: {length: 20%, freeze: [body], knobs: {lr: {shape: cosine, to: 0.0}}}
optimizer: {lr: 1e-2, ema: 0.95}
