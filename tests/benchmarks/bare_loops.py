"""MAE-ResNet's training step as a competent user would write it without Twinstep.

Each function returns `run(steps)`, which trains and then waits for the device.
"""

import numpy as np

LOG_EVERY = 10


def batches(data, size):
    rng, columns = np.random.default_rng(0), data.train.columns
    while True:
        order = rng.permutation(len(data.train))
        for start in range(0, len(order) - size + 1, size):
            batch = {name: each[order[start : start + size]] for name, each in columns.items()}
            yield batch | {"hidden": rng.random((size, 4, 4)) < rng.uniform(0.1, 0.6, (size, 1, 1))}


def jax_loop(config, definition, data):
    import jax
    import optax
    from flax import nnx

    rule, stream = config.optimizer, batches(data, config.schedule.batch_size)
    graph, params = nnx.split(nnx.jit(lambda: definition.flax(data.facts, nnx.Rngs(0)))())
    params, tree = jax.tree.flatten(params)
    adamw = optax.adamw(rule.lr, *rule.betas, weight_decay=rule.weight_decay)
    optimizer = optax.chain(optax.clip_by_global_norm(rule.clip), adamw)
    state = params, optimizer.init(params), [each.copy() for each in params]

    def loss_of(params, batch):
        return nnx.merge(graph, tree.unflatten(params))(batch, {"lambda_cls": 0.1})["loss"].mean()

    @jax.jit(donate_argnums=0)
    def step(state, batch):
        params, moments, ema = state
        loss, gradients = jax.value_and_grad(loss_of)(params, batch)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        return (params, moments, optax.incremental_update(params, ema, 1 - rule.ema)), loss

    def run(steps):
        nonlocal state
        for number in range(1, steps + 1):
            state, loss = step(state, next(stream))
            if number % LOG_EVERY == 0:
                float(loss)
        jax.block_until_ready(state)

    return run


def torch_loop(config, definition, data):
    import torch

    rule, stream = config.optimizer, batches(data, config.schedule.batch_size)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = definition.torch(data.facts).to(device)
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(
        params, rule.lr, rule.betas, weight_decay=rule.weight_decay, fused=True
    )
    ema = [each.detach().clone() for each in params]

    def run(steps):
        for number in range(1, steps + 1):
            batch = {name: torch.from_numpy(each).to(device) for name, each in next(stream).items()}
            loss = model(batch | {"label": batch["label"].long()}, {"lambda_cls": 0.1})[
                "loss"
            ].mean()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(params, rule.clip, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                torch._foreach_lerp_(ema, params, 1 - rule.ema)
            if number % LOG_EVERY == 0:
                loss.item()

    return run
