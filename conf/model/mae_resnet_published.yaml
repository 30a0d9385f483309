_target_: twinstep_zoo.mae_resnet.MaeResNet
base_channels: 256
layers: [3, 4, 6, 3]
patch_size: 2
mask_ratio: [0.5, 0.5]
