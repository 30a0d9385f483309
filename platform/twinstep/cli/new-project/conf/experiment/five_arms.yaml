# @package _global_
# A harder task, for a wider model.
#   twinstep --config-dir conf +experiment=five_arms
vars:
  width: 128

dataset:
  arms: 5
