# Plain text, JSON Lines or Parquet, as documents or as chats: dataset.root=FILE_OR_FOLDER.
_target_: twinstep_zoo.text.dataset.Text
root: ???
tokenizer: ${oc.select:model.pretrained,null}
