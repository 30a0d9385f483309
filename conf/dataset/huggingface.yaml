# A Hugging Face dataset, by dataset.root=FOLDER or dataset.name=OWNER/NAME.
_target_: twinstep.data.images.huggingface.HuggingFace
