# Built in: Newton's Opticks, 567 kB of English, unless dataset.root names another text.
_target_: twinstep_zoo.text.dataset.Prose
tokenizer: ${oc.select:model.pretrained,null}
