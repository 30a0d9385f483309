"""Datasets of pictures, and the same reading of pictures for prediction.

A source augments only when its draws' stream is "train", so any other stream gets centre crops.
The fact `augmented` says whether training examples differ from those.
"""
