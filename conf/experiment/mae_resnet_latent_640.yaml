# @package _global_
# MAE-ResNet as published, on ImageNet latents at width 640, with a classifier phase: 2.69B.
#   python -m platform +experiment=mae_resnet_latent_640 dataset.root=IMAGENET backend.devices=8
# Not run at this size.
defaults: [mae_resnet_latent_256, _self_]

main_metrics: [eval_nomask/accuracy, eval/recon_loss]
model: {base_channels: 640}
backend: {microbatches: 4}  # Nothing in the model spans a batch, so the result is the same.
schedule:
  steps: 200000
  phases: {finetune: {length: 3000}}
checkpoint: {keep_every: 50000}
