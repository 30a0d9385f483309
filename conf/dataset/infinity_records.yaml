# Infinity's own JSON Lines files, with their rules for long and short captions.
_target_: twinstep_zoo.infinity.records.Records
