# @package _global_
# Finetunes the large model on TVQA, as published.
#   python -m platform +experiment=merlot_reserve_tvqa_large dataset.root=TVQA init_from=RUN \
#       backend.devices=8
# Not run at this size.
defaults:
  - merlot_reserve_vcr_base
  - override /model: merlot_reserve_large
  - override /dataset: tvqa
  - _self_

main_metrics: [eval/joint_acc, eval/text_acc, eval/audio_acc]
model: {_target_: twinstep_zoo.merlot_reserve.Tvqa}
backend: {activation_checkpointing: true}
schedule: {steps: 3epochs}
optimizer: {lr: 5e-6}
declared:
  examples: 122039
  facts: {task: tvqa}
