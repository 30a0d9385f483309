tensorboard: true
