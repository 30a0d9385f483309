# @package _global_
# Finetunes the large model on questions about videos, at the rate published for TVQA.
#   python -m platform +experiment=merlot_reserve_tvqa dataset.root=VIDEOS init_from=RUN
# Not run at this size. It also reads TVQA itself, for which merlot_reserve_tvqa_large is set up.
defaults:
  - merlot_reserve_vcr
  - override /model: merlot_reserve_large
  - _self_

dataset: {segments: 8, reads: sound}
model: {lang_seq_len: 256}
schedule: {steps: 3epochs}
optimizer: {lr: 5e-6}
declared:
  examples: 122039
  facts: {answers: 5}
