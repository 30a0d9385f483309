"""Reads datasets of pictures, and reads pictures in the same way for prediction.

A source augments only when `draws.stream` is "train", so any other stream gets centre crops. The
fact `augmented` says whether training examples differ from those crops.
"""
