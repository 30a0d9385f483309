# @package _global_
# A short run with Flan-T5 and five aspect ratios, on Debian's tuxpaint-stamps-default.
#   python -m platform +experiment=infinity_stamps
# 78 s on one CPU core, once the tokenizer and the text features exist; 0.636 of held-out bits.
defaults:
  - infinity
  - override /backend: lightning
  - override /dataset: captioned
  - _self_

dataset: {root: /usr/share/tuxpaint/stamps, image_size: 32, first_line: true, skip_damaged: true}
model:
  text_encoder: google/flan-t5-small
  text_length: 32
  ratios: [0.5, 0.75, 1.0, 1.333, 2.0]
  sampling: {prompts: [A red apple., A penguin., The letter A.]}
schedule: {steps: 200}
