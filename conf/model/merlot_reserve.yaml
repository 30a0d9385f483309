# A small model, for segments of two seconds.
_target_: twinstep_zoo.merlot_reserve.MerlotReserve
hidden_size: 64
size_per_head: 32
kernel_scale: 0.1
position_unit: 16
vocab_size: 512
vit_num_layers: 1
audio_num_layers: 1
joint_num_layers: 2
span_num_layers: 1
output_grid: [4, 4]
vit_patch_size: 6
audio_seq_length: 24
audio_patch_size: 6
audio_token_length: 1
num_segments: 4
lang_seq_len: 12
seq_len: 20
text_span_length: 4
text_span_budget: 2
num_text_spans_to_include: 4
