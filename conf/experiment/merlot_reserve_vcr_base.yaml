# @package _global_
# Finetunes the base model on VCR, as published.
#   python -m platform +experiment=merlot_reserve_vcr_base dataset.root=VCR init_from=RUN \
#       backend.devices=8
# Not run at this size.
defaults:
  - override /model: merlot_reserve_base
  - override /dataset: vcr
  - override /optimizer: merlot_reserve_finetune

main_metrics: [eval/q2ar_acc, eval/qa_acc, eval/qar_acc]
init_from: ???
init: {skip: [score]}
dataset: {workers: 8}
model:
  _target_: twinstep_zoo.merlot_reserve.Vcr
  tokenizer: ${init_from}
backend: {precision: bf16}
schedule:
  steps: 5epochs
  batch_size: 32
  phases:
    warmup: {length: 0.5epochs, knobs: {lr: {from: 0.0, to: 1.0}}}
    train: {length: rest, knobs: {lr: {to: 0.0, stretch: 1}}}
optimizer: {lr: 1e-5}
eval: {every: 1epoch}
declared:
  examples: 212923
  facts: {task: vcr}
