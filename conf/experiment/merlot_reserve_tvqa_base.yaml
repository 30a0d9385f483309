# @package _global_
# Finetunes the base model on TVQA. The rate and the length are those published for the large model.
#   python -m platform +experiment=merlot_reserve_tvqa_base dataset.root=TVQA init_from=RUN \
#       backend.devices=8
# Not run at this size.
defaults:
  - merlot_reserve_tvqa_large
  - override /model: merlot_reserve_base
  - _self_
