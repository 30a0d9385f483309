# @package _global_
# A clip that always bites, a frozen phase, and a second update that starts late.
defaults: [toy, _self_]
schedule:
  phases:
    warmup: {freeze: [blocks.0]}
    finetune: {start: [critic], knobs: {critic_lr: {from: 0.5, to: 1.0}}}
optimizer:
  clip: 0.05
  decay_min_axes: 2
  lr_scales: {stem: 0.5}
  updates:
    critic: {parameters: [critic], method: criticise, lr: 2e-2, eps: 1e-4, clip: 0.05}
