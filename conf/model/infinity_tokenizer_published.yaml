# Stride 16 and 32 bits, with LPIPS and the discriminator.
_target_: twinstep_zoo.infinity.BitTokenizer
