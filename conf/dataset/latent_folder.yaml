# MAE-ResNet's cached latents, as ROOT/{train,val}/<class>/*.pt. Add model.input=cached_latent.
_target_: twinstep_zoo.mae_resnet.latent_folder.LatentFolder
