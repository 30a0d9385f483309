# @package _global_
# Finetunes the base model on questions about pictures, at the rate published for VCR.
#   python -m platform +experiment=merlot_reserve_vcr dataset.root=PICTURES init_from=RUN
# Not run at this size. It also reads VCR itself, for which merlot_reserve_vcr_base is set up.
defaults:
  - override /model: merlot_reserve_base
  - override /dataset: video_questions
  - override /optimizer: merlot_reserve_finetune

main_metrics: [eval/accuracy]
init_from: ???
init: {skip: [score]}
dataset: {segments: 1, reads: frames}
model:
  _target_: twinstep_zoo.merlot_reserve.MultipleChoice
  tokenizer: ${init_from}
  output_grid: [18, 32]
backend: {precision: bf16}
schedule:
  steps: 5epochs
  batch_size: 32
  phases:
    warmup: {length: 0.5epochs, knobs: {lr: {from: 0.0, to: 1.0}}}
    train: {length: rest, knobs: {lr: {to: 0.0}}}
optimizer: {lr: 1e-5}
eval: {every: 1epoch}
declared:
  examples: 212923
  facts: {spectrogram_frames: 188, segments: "${dataset.segments}", answers: 4}
