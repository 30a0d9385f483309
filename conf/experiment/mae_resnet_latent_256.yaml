# @package _global_
# MAE-ResNet as published, on ImageNet latents at width 256: 431M parameters.
#   python -m platform +experiment=mae_resnet_latent_256 dataset.root=IMAGENET backend.devices=8
# Not run at this size.
defaults:
  - override /model: mae_resnet_published
  - override /dataset: image_folder

main_metrics: [eval/recon_loss, eval_ema/recon_loss]
seed: 42
model: {input: online_latent}
dataset: {image_size: 256, workers: 8}
declared:  # ImageNet
  examples: 1281167
  facts:
    image_size: ["${dataset.image_size}", "${dataset.image_size}"]
    channels: ${dataset.channels}
    num_classes: 1000
backend: {precision: bf16, sharding: hsdp}
schedule:
  steps: 30000
  batch_size: 8192
  phases:
    warmup: {length: 4000, knobs: {lr: {from: "${ratio:1e-6,${optimizer.lr}}", to: 1.0}}}
    pretrain: {length: rest}
    finetune: {length: 0, knobs: {lambda_cls: {to: 0.1, over: 1000}}}
optimizer: {lr: 4e-3, weight_decay: 0.01, clip: 2.0, ema: 0.9995}
log: {every: 40}
eval: {every: 2000, samples: 5000}
checkpoint: {every: 5000, keep_last: 2, keep_every: 500000, keep_phase_ends: true}
