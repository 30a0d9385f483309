_target_: twinstep.data.digits.Digits
