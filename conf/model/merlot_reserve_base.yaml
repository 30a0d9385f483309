# Every default is the published base model's.
_target_: twinstep_zoo.merlot_reserve.MerlotReserve
