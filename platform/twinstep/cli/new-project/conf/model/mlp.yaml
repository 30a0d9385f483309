# `features` and `num_classes` come from the dataset's facts.
_target_: my_project.model.Mlp
width: ${vars.width}
activation:
  _target_: torch.nn.GELU
