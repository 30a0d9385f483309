# @package _global_
# A short run with Flan-T5 and five aspect ratios, on Debian's tuxpaint-stamps-default.
#   python -m platform +experiment=infinity_stamps
# RESULT
defaults:
  - infinity
  - override /backend: lightning
  - override /dataset: captioned
  - _self_

dataset: {root: /usr/share/tuxpaint/stamps, first_line: true, skip_damaged: true}
model:
  text_encoder: google/flan-t5-small
  text_length: 32
  ratios: [0.5, 0.75, 1.0, 1.333, 2.0]
  sampling: {prompts: [A red apple., A penguin., The letter A.]}
schedule: {steps: 200}
