# @package _global_
# Finetunes the small model to pick a slide's name out of four. Without init_from=RUN, it pretrains.
#   python -m platform +experiment=merlot_reserve_choice
# 103 s on one CPU core with Lightning, after pretraining; 0.99 of held-out questions.
defaults:
  - override /model: merlot_reserve_choice
  - override /dataset: slideshow_questions
  - override /optimizer: merlot_reserve_finetune

main_metrics: [eval/accuracy]
needs:
  pretrained: {experiment: merlot_reserve}
init_from: needs://pretrained
init: {skip: [score]}
dataset: {segment_seconds: 2.0, frame_size: [32, 32], segments: 1}
model:
  tokenizer: ${init_from}
schedule:
  steps: 600
  batch_size: 16
  phases:
    warmup: {length: 10%, knobs: {lr: {from: 0.0, to: 1.0}}}
    train: {length: rest, knobs: {lr: {to: 0.0}}}
optimizer: {lr: 1e-3}
log: {every: 10}
