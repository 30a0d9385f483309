_target_: twinstep_zoo.merlot_reserve.MerlotReserve
hidden_size: 1024
vit_num_layers: 24
joint_num_layers: 24
