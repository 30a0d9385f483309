_target_: guessing.Guessing
