# ROOT/{train,val}/<class>/*, or ROOT/<class>/* with a seeded split.
_target_: twinstep.data.images.folder.ImageFolder
