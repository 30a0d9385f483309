# UniTok's protocol for rFID and the Inception score: every reference picture, cropped to 256×256.
#   twinstep eval export dataset=unitok_rfid dataset.root=imagenet_reference_batch \
#       model.scoring.features=weights-inception-2015-12-05-6726825d.pth
# The original reports 0.41 for its released weights. Not run at that size.
_target_: twinstep_zoo.unitok.evaluation.protocols.ReferenceFolder
