# @package _global_
# A small bit tokenizer on the built-in Twemoji, without LPIPS or a discriminator.
#   python -m platform +experiment=infinity_tokenizer
# About a minute on two CPU cores; 20.2 dB on held-out pictures.
defaults:
  - override /backend: lightning
  - override /model: infinity_tokenizer
  - override /dataset: twemoji
  - override /schedule: warmup_cosine

main_metrics: [eval/psnr]
dataset: {augment: false, resize: lanczos}
schedule: {steps: 700, batch_size: 8}
optimizer: {lr: 3e-3, weight_decay: 0.01, clip: 1.0}
log: {every: 20}
