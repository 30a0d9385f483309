# 1,914 named Twemoji pictures (CC BY 4.0), built in.
_target_: twinstep.data.twemoji.Twemoji
