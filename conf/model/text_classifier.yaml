# A text classifier from transformers: model.pretrained=NAME, or model.config.
_target_: twinstep_zoo.huggingface.text_classifier.TextClassifier
