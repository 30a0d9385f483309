"""Makes tiny models of the transformers library, and runs its own `Trainer` for comparison."""

import csv

import numpy as np
import torch
import transformers
from PIL import Image

from twinstep.config.composer import Composer
from twinstep.experiment.stages import Experiment
from twinstep_zoo.text.tokenizer import load_tokenizer

VOCABULARY = 260
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 16}
TEXT = {"vocab_size": VOCABULARY, "max_position_embeddings": 64, **LAYERS}
DECODER = TEXT | {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
GATED = DECODER | {"intermediate_size": 32, "num_key_value_heads": 1}
TINY = {
    "gpt2": ("CausalLM", DECODER),
    "llama": ("CausalLM", GATED | {"tie_word_embeddings": True, "is_llama_config": True}),
    "mixtral": ("CausalLM", GATED | {"num_local_experts": 11}),
    "gpt_neox": ("CausalLM", DECODER | {"intermediate_size": 32}),
    "falcon": ("CausalLM", DECODER),
    "mamba": ("CausalLM", {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1}),
    "mobilenet_v1": ("ImageClassification", {"depth_multiplier": 0.05, "image_size": 16}),
    "bert": ("MaskedLM", TEXT | {"intermediate_size": 32}),
    "vit": ("ImageClassification", LAYERS | {"image_size": 16, "patch_size": 8, "num_labels": 5}),
    "resnet": (
        "ImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "num_labels": 5},
    ),
}


def tiny(kind, seed=0, **more):
    task, settings = TINY[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings | more)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def saved(folder, kind, seed=0, dtype=torch.float32, shard="1GB", **more):
    """A folder as a hub's repository would be."""
    tiny(kind, seed, **more).to(dtype).save_pretrained(folder, max_shard_size=shard)
    if TINY[kind][0] == "ImageClassification":
        scale = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
        transformers.ViTImageProcessorPil(size=16, **scale).save_pretrained(folder)
    else:
        load_tokenizer(None).save_pretrained(folder)
    return folder


def loaded(task, folder, **options):
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_pretrained(folder, use_kernels=False, **options)


def experiment(*overrides):
    return Experiment(Composer([]).config([str(each) for each in overrides]))


def reviews(path, count=96):
    """A table whose texts say their class, with a number that follows from it too."""
    rng, words = np.random.default_rng(0), {"good": "xxxx", "bad": "oooo", "so-so": "----"}
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["review", "mood", "stars"])
        for number, mood in enumerate(rng.choice(list(words), count)):
            text = f"no {number} was {' '.join([words[mood]] * rng.integers(3, 6))}"
            table.writerow([text, mood, 100 + 10 * list(words).index(mood) + rng.random()])
    return path


def colours(folder, count=12):
    rng = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 120, (24, 36, 3), np.uint8)
            pixels[..., channel] += 130
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def losses_of_trainer(overrides, folder):
    """Each step's loss under transformers' `Trainer`, with a command's batches and settings."""
    ours = experiment(*overrides)
    config, batches = ours.config, ours.train_batches()
    rows = [
        {name: torch.tensor(batch[name][row]).long() for name in ("input_ids", "labels")}
        for batch in (batches[step] for step in range(ours.timeline.steps))
        for row in range(config.schedule.batch_size)
    ]
    model = loaded("CausalLM", config.model.settings["pretrained"], dtype=torch.float32)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=config.schedule.batch_size,
        train_sampling_strategy="sequential",
        max_steps=ours.timeline.steps,
        learning_rate=config.optimizer.lr,
        adam_beta2=config.optimizer.betas[1],
        lr_scheduler_type="constant",
        weight_decay=config.optimizer.weight_decay,
        max_grad_norm=config.optimizer.clip,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return np.array([each["loss"] for each in trainer.state.log_history if "loss" in each])


def like_trainer(pretrained, *more):
    return [
        *(
            "model=causal_lm",
            f"model.pretrained={pretrained}",
            "model.dropout=0",
            "model.samples=0",
        ),
        *("dataset=prose", "dataset.length=32", "schedule.steps=20", "schedule.batch_size=4"),
        *("optimizer.weight_decay=0.1", "optimizer.decay_min_axes=2", "optimizer.clip=1.0"),
        *("log.every=1", "eval.samples=8", *more),
    ]
