# @package _global_
# The small Infinity and its tokenizer for longer, with baselines for its bits and its captions.
#   python -m platform +experiment=infinity_twemoji
# 22 minutes on one CPU core; 0.626 of held-out bits, against 0.554 for the commonest values.
defaults:
  - infinity
  - override /backend: lightning
  - _self_

main_metrics: [eval/bit_accuracy, eval/commonest_bit_accuracy, eval/caption_gain]
needs:
  tokenizer: {overrides: [backend=lightning, schedule.steps=2400]}
model:
  width: 80
  depth: 4
  text_dim: 256
  scale_weights: equal
  sampling: {count: 16, prompts: [red heart, green heart, blue heart]}
schedule: {steps: 4500}
log: {every: 50}
eval:
  every: 1500
  evaluators:
    commonest: {_target_: twinstep_zoo.infinity.baselines.CommonestBits}
    captions: {_target_: twinstep_zoo.infinity.baselines.CaptionGain}
