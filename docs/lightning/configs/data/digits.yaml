_target_: src.digits.Digits
batch_size: 64
