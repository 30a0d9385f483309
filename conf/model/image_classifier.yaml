# An image classifier from transformers: model.pretrained=NAME, or model.config.
_target_: twinstep_zoo.huggingface.image_classifier.ImageClassifier
