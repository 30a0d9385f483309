# @package _global_
# A small UniTok on the built-in Twemoji, without LPIPS and without DINOv2's weights.
#   python -m platform +experiment=unitok
# 203 s on two CPU cores, or 89 s with Lightning; 16.8 dB and recall@10 of 0.25, held out.
defaults:
  - override /model: unitok
  - override /dataset: twemoji
  - override /schedule: unitok
  - override /optimizer: unitok

main_metrics: [eval/psnr, eval/recall_at_10]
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
