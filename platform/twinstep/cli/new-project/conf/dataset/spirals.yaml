_target_: my_project.data.Spirals
arms: 3
