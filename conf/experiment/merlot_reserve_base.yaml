# @package _global_
# MERLOT Reserve as published, at the base size: 316M parameters.
#   python -m platform +experiment=merlot_reserve_base dataset.root=VIDEOS dataset.prose=TEXTS \
#       backend.nodes=8 backend.devices=8
# Not run at this size.
defaults:
  - override /model: merlot_reserve_base
  - override /dataset: videos
  - override /optimizer: merlot_reserve

main_metrics: [eval/imgs_to_audio_accuracy, eval/audio2text_accuracy]
dataset: {workers: 8}
# Micro-batches would save memory too, but would shrink the set of negatives.
backend: {precision: bf16, activation_checkpointing: true}
schedule:
  steps: 750000
  batch_size: 1024
  phases:
    warmup: {length: 3750, knobs: {lr: {from: 0.0, to: 1.0}}}
    train: {length: rest, knobs: {lr: {shape: cosine, to: 0.02, stretch: 1}}}
optimizer: {lr: 4e-4}
eval: {every: 7500, samples: 4096, quick_every: 7500, quick_samples: 4096}
checkpoint: {every: 7500, keep_every: 7500}
declared:
  examples: 76800000 # YT-Temporal-1B, of which the run makes ten epochs
  facts: {segment_seconds: 5.0, frame_size: [288, 512], spectrogram_frames: 188, prose: true}
