# @package _global_
# Finetunes the large model on TVQA, or at its published rate on your questions.jsonl about videos.
#   python -m platform +experiment=merlot_reserve_tvqa dataset.root=TVQA init_from=RUN
# Not run at this size.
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
