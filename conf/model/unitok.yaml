# A UniTok for 32×32 pictures. It downloads nothing, and so goes without two pretrained parts:
# there is no LPIPS, and the discriminator reads a random frozen transformer instead of DINOv2.
_target_: twinstep_zoo.unitok.UniTok
widths: [8, 16, 128]
depth: 1
heads: 4
drop_path: 0.0
code_width: 64
codebooks: 16
codes: 64
embed_dim: 64
text: {width: 64, heads: 2, depth: 1, vocabulary: 4096, context: 12}
discriminator: {backbone: null, width: 16, heads: 1, patch: 8, grid: 4, taps: [0], groups: 4, kernel: 3}
lpips: null
losses: {clip: 0.03, gan: 0.05}
