# @package _global_
# UniTok as published: 820,298,692 parameters and a discriminator, on one epoch of DataComp-1B.
#   python -m platform -m +experiment=unitok_large 'dataset.root="/data/datacomp/*.tar"' \
#       dataset.stream=true dataset.lanes=1024 backend.nodes=32 backend.devices=8 \
#       hydra/launcher=slurm
# Not run at this size. It downloads DINOv2 and VGG-16, unless folders are named for them.
defaults:
  - override /model: unitok_large
  - override /dataset: captioned
  - override /schedule: unitok
  - override /optimizer: unitok

main_metrics: [eval/psnr, eval/recall_at_10]
dataset: {image_size: 256, resize: bicubic, skip_damaged: true, val_fraction: 4e-5, workers: 8}
declared:
  examples: 1280000000
  facts: {channels: 3, image_size: ["${dataset.image_size}", "${dataset.image_size}"]}
# Micro-batches would save memory too, but would shrink the set of negatives.
backend: {precision: bf16, sharding: hsdp, activation_checkpointing: true}
schedule: {steps: 78128, batch_size: 16384}
eval: {every: 12.5%}
checkpoint: {every: 12.5%}
