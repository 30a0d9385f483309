_target_: twinstep_zoo.mae_resnet.MaeResNet
base_channels: 16
layers: [1, 1, 1, 1]
