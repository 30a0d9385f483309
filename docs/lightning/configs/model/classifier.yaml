_target_: src.classifier.Classifier
net:
  _target_: torch.nn.Sequential
  _args_:
    - {_target_: torch.nn.Linear, in_features: 64, out_features: 128}
    - {_target_: torch.nn.ReLU}
    - {_target_: torch.nn.Linear, in_features: 128, out_features: 10}
optimizer: {_target_: torch.optim.Adam, _partial_: true, lr: 0.01}
scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true, patience: 1}
