_target_: twinstep.data.digits.Digits
# At 8×8 a ResNet's last stage is one pixel, and norms over so few values amplify rounding.
zoom: 2
