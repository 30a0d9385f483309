_target_: twinstep_zoo.mae_resnet.MaeResNet
base_channels: 8
layers: [1, 1, 1, 1]
patch_size: 4
mask_ratio: [0.1, 0.6]
eval_mask_ratio: [0.5, 0.5]
