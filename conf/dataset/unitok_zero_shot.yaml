# UniTok's protocol for zero-shot accuracy: class folders at 256×256, and CLIP's 80 templates.
#   twinstep eval export dataset=unitok_zero_shot dataset.root=imagenet/val
# The original reports 70.8% for its released weights. Not run at that size.
_target_: twinstep_zoo.unitok.evaluation.protocols.ZeroShotFolder
