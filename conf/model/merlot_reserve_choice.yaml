# The encoders of model=merlot_reserve, with a score for each answer.
_target_: twinstep_zoo.merlot_reserve.MultipleChoice
hidden_size: 64
size_per_head: 32
kernel_scale: 0.1
position_unit: 16
vocab_size: 512
vit_num_layers: 1
audio_num_layers: 1
joint_num_layers: 2
output_grid: [4, 4]
vit_patch_size: 6
audio_seq_length: 24
audio_patch_size: 6
audio_token_length: 1
lang_seq_len: 12
