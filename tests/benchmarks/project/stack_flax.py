from flax import nnx


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.up, self.down = (nnx.Linear(width, width, rngs=rngs) for _ in range(2))

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(x)))


class Stack(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.blocks = nnx.List([Block(width, rngs) for _ in range(depth)])

    def __call__(self, batch, knobs):
        x = batch["x"]
        for block in self.blocks:
            x = block(x)
        return {"loss": ((x - batch["x"] ** 2) ** 2).mean(1)}
