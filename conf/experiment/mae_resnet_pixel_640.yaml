# @package _global_
# MAE-ResNet as published, on ImageNet pixels at width 640, with a classifier phase: 2.69B.
#   python -m platform +experiment=mae_resnet_pixel_640 dataset.root=IMAGENET backend.devices=8
# Not run at this size.
defaults: [mae_resnet_latent_640, _self_]

model: {input: pixel, input_patch_size: 8}
