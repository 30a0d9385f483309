# @package _global_
# MERLOT Reserve on the built-in slideshow, whose pictures are named aloud and subtitled.
#   python -m platform +experiment=merlot_reserve
# 122 s on two CPU cores; matches 0.51 of held-out frames to their sound, where chance is 0.03.
defaults:
  - override /model: merlot_reserve
  - override /dataset: slideshow
  - override /schedule: warmup_cosine
  - override /optimizer: merlot_reserve

main_metrics: [eval/imgs_to_audio_accuracy, eval/audio2text_accuracy]
dataset: {segment_seconds: 2.0, frame_size: [32, 32], max_speed: 1, takes: 2}
model: {retrieval_candidates: 32}
schedule:
  steps: 800
  batch_size: 16
  phases:
    warmup: {length: 10%}
optimizer: {lr: 2e-3, lr_scales: {contrastive_scales: 5}}
log: {every: 10}
