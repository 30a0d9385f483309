# Pictures with captions: sibling .txt files, CSV, TSV or JSON Lines tables, or tar shards.
_target_: twinstep.data.images.captioned.dataset.Captioned
