# @package _global_
# A linear probe on a frozen, pretrained MAE-ResNet. Without init_from=RUN, it pretrains first.
#   python -m platform +experiment=mae_resnet_probe
defaults: [mae_resnet_finetune, _self_]

schedule:
  phases:
    warmup: {freeze: [encoder, decoder]}
    train: {freeze: [encoder, decoder]}
optimizer: {lr: 5e-2}
