"""Whole commands, with their data loading, against the trainers that people come from.

The peers write no logs, progress bars or checkpoints, and evaluate nothing. Twinstep logs in
each turn, since the figure would leave out a cost that only some turns have.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from contest import Contender, contest, ready
from workloads import BACKENDS, PROJECT, Turns, Workload, in_turns, overrides

from twinstep.cli.main import run
from twinstep.host.gpus import visible_gpus

BLOCK, STEPS = 2, 10**6
MODULE_SIZE = {"width": 768, "depth": 12, "batch_size": 64} if visible_gpus() else {}


def ours(words):
    folder = Path(tempfile.mkdtemp(), "run")
    run(
        [
            f"--config-dir={PROJECT}",
            *words,
            in_turns(BLOCK),
            f"log.every={BLOCK}",
            f"run.dir={folder}",
        ]
    )


def module_words(backend):
    sizes = [f"+model.{name}={size}" for name, size in MODULE_SIZE.items()]
    module = "model._target_=transformer_lightning.Transformer"
    return [module, *sizes, f"backend={backend}", f"schedule.steps={STEPS}", "optimizer.clip=1"]


def lightnings_trainer():
    import lightning

    sys.path.append(str(PROJECT))
    from transformer_lightning import Transformer

    class Pausing(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            turns(trainer.global_step, {})

    turns = Turns(BLOCK)
    trainer = lightning.Trainer(
        devices=1, max_steps=STEPS, gradient_clip_val=1, barebones=True, callbacks=Pausing()
    )
    trainer.fit(Transformer(**MODULE_SIZE))


def language_model_words(backend):
    return overrides("language_model", backend)


def transformers_trainer():
    """Trains the network of `language_model` on the same rows, which it holds in memory."""
    import torch
    import transformers

    class Pausing(transformers.TrainerCallback):
        def on_step_end(self, arguments, state, control, **_):
            turns(state.global_step, {})

    work, turns = Workload(language_model_words("lightning")), Turns(BLOCK)
    config = transformers.AutoConfig.for_model(**work.facts["network"]["config"])
    config.use_cache = False
    rows = torch.from_numpy(np.concatenate([each["input_ids"] for each in work.batches])).long()
    rule = work.config.optimizer
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=STEPS,
        per_device_train_batch_size=work.config.schedule.batch_size,
        optim="adamw_torch_fused",
        learning_rate=1e-4,
        weight_decay=rule.weight_decay,
        max_grad_norm=rule.clip,
        save_strategy="no",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=bool(visible_gpus()),
    )
    data = [{"input_ids": row, "labels": row} for row in rows] * 1000
    network = transformers.AutoModelForCausalLM.from_config(config)
    transformers.Trainer(network, arguments, train_dataset=data, callbacks=[Pausing]).train()


PEERS = {
    "lightning": (lightnings_trainer, module_words),
    "transformers": (transformers_trainer, language_model_words),
}


def peer(names=PEERS, backends=BACKENDS):
    for name in names:
        trainer, words = PEERS[name]
        runs = [Contender(ours, words(backend)) for backend in backends]
        with ready(theirs := Contender(trainer), *runs):
            for backend, each in zip(backends, runs, strict=True):
                yield contest(f"peer/{name}/{backend}", each, theirs)
