# @package _global_
# MAE-ResNet on Fashion-MNIST, which Debian installs as dataset-fashion-mnist.
#   python -m platform +experiment=mae_resnet_fashion
# 0.904 on the test set. On a CPU, XLA is slower at these convolutions than torch.
defaults:
  - override /backend: lightning
  - override /model: mae_resnet
  - override /dataset: fashion_mnist
  - override /schedule: pretrain_finetune

main_metrics: [eval_nomask/accuracy, eval/recon_loss]
model: {base_channels: 16, input_patch_size: 2, patch_size: 2, mask_ratio: [0.0, 0.4]}
dataset: {augment: false}
schedule:
  steps: 4000
  batch_size: 64
  phases:
    warmup: {length: 5%}
    finetune:
      length: 90%
      knobs: {lambda_cls: {to: 0.5, over: 2%}}
optimizer: {lr: 3e-3, weight_decay: 0.05, clip: 2.0, ema: 0.99}
eval: {batch_size: 500}
