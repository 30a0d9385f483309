"""Training as a competent user would write it without Twinstep, for any of its models.

Twinstep only builds the module, and says which parameters each update has. Each function returns
`run(steps)`, which trains and then waits for the device. With `tuned`, the module and the process
get what Twinstep's backend gives them, so that only the loops differ.
"""

import functools
import itertools

import numpy as np

from twinstep import Carry, Knobs
from twinstep.contracts.backend import connect
from twinstep.training import initial_state
from twinstep.training.param_groups import plan_optimization


def _decaying(update):
    return {name: group.parameters[name].decays for name, group in update.parameters.items()}


def _prepared(work, module_spec):
    """The first weights, the plan of a step, and each update with the names that it trains."""
    optimization = plan_optimization(work.config, work.model, work.timeline, module_spec)
    state = initial_state.fresh_state(
        work.config, work.model, work.facts, module_spec, optimization
    )
    state |= initial_state.fixed_state(work.model, module_spec, optimization)
    weights = {name.removeprefix("model/"): each for name, each in state.items()}
    plan = work.timeline.at(work.timeline.steps // 2)
    return weights, plan, [optimization.updates[name] for name in plan.phase.active]


def _carried(outputs):
    return {name: each.value for name, each in outputs.items() if isinstance(each, Carry)}


def _stock_attention(own, q, k, v, mask, noise=None):
    """JAX's attention with a dense mask. It has no dropout, for which `own` is kept."""
    import jax

    if noise:
        return own(q, k, v, mask, noise)
    parts = []
    if mask.ends is not None:
        parts.append(np.arange(k.shape[1]) < mask.ends[:, None, :, None])
    if mask.key_segments is not None:
        parts.append(mask.query_segments[:, None, :, None] == mask.key_segments[:, None, None])
    dense = functools.reduce(jax.numpy.logical_and, parts) if parts else None
    return jax.nn.dot_product_attention(q, k, v, mask=dense, scale=1.0)


def jax_loop(work, tuned):
    import jax
    import optax
    from flax import nnx
    from jax.sharding import NamedSharding
    from jax.sharding import PartitionSpec as P

    from twinstep_jax import blockwise, tuning
    from twinstep_jax.twin import Twin

    config = work.config
    if tuned:
        connect(config.backend, work.world)
    else:
        jax.config.update("jax_default_matmul_precision", "highest")
        blockwise.attend = functools.partial(_stock_attention, blockwise.attend)
    build = functools.partial(work.model.flax, work.facts)
    twin = Twin(build, config.backend)
    weights, plan, updates = _prepared(work, twin.module_spec)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    names, tree = list(twin.abstract), jax.tree.structure(abstract)
    arrays = {n: twin.canonical[n].to_native(each).read() for n, each in weights.items()}
    arrays |= twin.own_values({name: None for name in names if name not in arrays}, 0)
    del weights

    mesh = jax.sharding.Mesh(jax.devices()[: config.backend.devices], "devices")
    by_rows = NamedSharding(mesh, P("devices"))
    if mesh.size > 1:  # XLA makes a quicker step of this than of shards of rows.
        split = {
            n: NamedSharding(mesh, P(*[None] * (a.ndim - 1), "devices")) for n, a in arrays.items()
        }
    arrays = jax.device_put(arrays, split if mesh.size > 1 else None)

    def optimizer_of(update):
        rule, mask = update.rule, _decaying(update)
        adamw = optax.adamw(
            rule.lr, *rule.betas, rule.eps, weight_decay=rule.weight_decay, mask=mask
        )
        return optax.chain(*[optax.clip_by_global_norm(rule.clip)] * bool(rule.clip), adamw)

    def loss_of(trained, arrays, method, batch, knobs):
        module = nnx.merge(graph, tree.unflatten([(arrays | trained)[n] for n in names]))
        module.train()
        if tuned:
            tuning.speed_up(module)
        outputs = getattr(module, method)(batch, Knobs(knobs, plan.phase.active))
        moved = dict(zip(names, jax.tree.leaves(nnx.state(module)), strict=True))
        return outputs["loss"].mean(), (
            {n: moved[n] for n in twin.module_spec.statistics},
            _carried(outputs),
        )

    def step(state, batch, knobs):
        arrays, moments, ema = state
        for number, (update, optimizer) in enumerate(zip(updates, optimizers, strict=True)):
            trained = {name: arrays[name] for name in update.parameters}
            (loss, (statistics, carried)), gradients = jax.value_and_grad(loss_of, has_aux=True)(
                trained, arrays, update.method, batch, knobs
            )
            changes, moments[number] = optimizer.update(gradients, moments[number], trained)
            arrays, batch = (
                arrays | statistics | optax.apply_updates(trained, changes),
                batch | carried,
            )
        if ema:
            ema = optax.incremental_update(
                {n: arrays[n] for n in ema}, ema, 1 - config.optimizer.ema
            )
        return (arrays, moments, ema), loss

    optimizers = [optimizer_of(update) for update in updates]
    owned = [{name: arrays[name] for name in update.parameters} for update in updates]
    moments = [each.init(own) for each, own in zip(optimizers, owned, strict=True)]
    ema = {n: arrays[n].copy() for own in owned for n in own if config.optimizer.ema}
    state, knobs = (arrays, moments, ema), jax.device_put(jax.tree.map(np.float32, plan.knobs))
    options = tuning.compiler_options(config.backend) if tuned else None
    step = jax.jit(step, donate_argnums=0, compiler_options=options)
    stream = itertools.cycle(work.batches)

    def run(steps):
        nonlocal state
        for number in range(1, steps + 1):
            batch = jax.device_put(next(stream), by_rows) if mesh.size > 1 else next(stream)
            state, loss = step(state, batch, knobs)
            if number % config.log.every == 0:
                float(loss)
        jax.block_until_ready(state)

    return run


def torch_module(work, tuned):
    import torch
    from torch.distributed.fsdp import fully_shard

    from twinstep_lightning import tuning
    from twinstep_lightning.sharding import allocate, fill
    from twinstep_lightning.twin import Twin

    if tuned:
        device = connect(work.config.backend, work.world).placement.device
    else:
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.allow_tf32 = False
    twin = Twin(functools.partial(work.model.torch, work.facts), work.config.backend, True)
    weights, plan, updates = _prepared(work, twin.module_spec)
    if tuned:
        tuning.speed_up(twin, alone=work.world.size == 1)
    if work.world.size > 1:
        for each in (*twin.model.blocks, twin.model):
            fully_shard(each)
    allocate(twin, device)
    for name, tensor in twin.model.state_dict().items():
        if name in weights:
            fill(tensor, weights[name])
    return twin.model, device, plan, updates


def torch_optimizer(model, update, tuned):
    import torch

    rule, parameters = update.rule, dict(model.named_parameters())
    groups = [
        {"params": some, "weight_decay": rule.weight_decay * decays}
        for decays in (True, False)
        if (some := [parameters[n] for n, each in _decaying(update).items() if each == decays])
    ]
    return torch.optim.AdamW(groups, rule.lr, rule.betas, rule.eps, fused=tuned or None)


def torch_batches(work):
    import torch

    def column(array):
        tensor = torch.tensor(array.astype(np.int64) if array.dtype == np.int32 else array)
        return tensor.pin_memory() if torch.cuda.is_available() else tensor

    return [{name: column(each) for name, each in batch.items()} for batch in work.batches]


def torch_loop(work, tuned):
    import torch

    config, stream = work.config, itertools.cycle(torch_batches(work))
    model, device, plan, updates = torch_module(work, tuned)
    optimizers = [torch_optimizer(model, update, tuned) for update in updates]
    owned = [[p for group in each.param_groups for p in group["params"]] for each in optimizers]
    trained = list(itertools.chain(*owned))
    ema = [each.detach().clone() for each in trained if config.optimizer.ema]
    values = {name: torch.tensor(each, device=device) for name, each in plan.knobs.items()}
    knobs = Knobs(values, plan.phase.active)
    model.requires_grad_(False)
    for each in trained:
        each.requires_grad_()

    def step(batch):
        for update, optimizer, own in zip(updates, optimizers, owned, strict=True):
            if len(updates) > 1:
                for others in owned:
                    for each in others:
                        each.requires_grad_(others is own)
            outputs = getattr(model, update.method)(batch, knobs)
            (loss := outputs["loss"].mean()).backward()
            batch |= {name: each.detach() for name, each in _carried(outputs).items()}
            if update.rule.clip:
                torch.nn.utils.clip_grad_norm_(own, update.rule.clip, foreach=tuned or None)
            optimizer.step()
            optimizer.zero_grad()
        if ema:
            with torch.no_grad():
                torch._foreach_lerp_(ema, trained, 1 - config.optimizer.ema)
        return loss

    def run(steps):
        for number in range(1, steps + 1):
            loss = step(
                {name: each.to(device, non_blocking=True) for name, each in next(stream).items()}
            )
            if number % config.log.every == 0:
                loss.item()
        loss.item()

    return run


LOOPS = {"jax": jax_loop, "lightning": torch_loop}
