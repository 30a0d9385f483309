# @package _global_
# The small UniTok for longer, held back from learning 1,538 names by heart.
#   python -m platform +experiment=unitok_twemoji
# 8 minutes on one CPU core; 19.0 dB and recall@10 of 0.279 on held-out pictures.
defaults:
  - unitok
  - override /backend: lightning
  - _self_

dataset: {crop_area: [0.8, 1.0], flip: true}
model:
  embed_dim: 32
  text: {vocabulary: 12000, drop_words: 0.4}
  losses: {clip: 0.008}
schedule: {steps: 2000}
optimizer: {weight_decay: 0.1}
