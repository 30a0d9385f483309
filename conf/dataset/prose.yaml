# Built in: Newton's Opticks, 567 kB of English, whose last part is held out.
_target_: twinstep_zoo.text.dataset.Prose
tokenizer: ${oc.select:model.pretrained,null}
