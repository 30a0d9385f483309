"""Small torch models of many kinds, written with no thought of JAX, and data for them all."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH, CLASSES = 31, 12, 4


class Mixed:
    """Each example has a picture, padded tokens and a spectrogram, and all tell its label."""

    def __init__(self, split):
        self.offset, self.size = {"train": (0, 64), "val": (1000, 20)}[split]

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        rng = np.random.default_rng(self.offset + index)
        label, mask = int(rng.integers(CLASSES)), np.arange(LENGTH) < rng.integers(6, LENGTH + 1)
        return {
            "label": label,
            "image": (rng.normal(size=(3, 16, 16)) + label / 2).astype(np.float32),
            "sound": (rng.normal(size=(8, 20)) + label / 2).astype(np.float32),
            "tokens": (3 + (label + np.arange(LENGTH) * rng.integers(1, 3)) % 27) * mask,
            "mask": mask.astype(np.int64),
        }


def classified(logits, batch):
    right = logits.argmax(-1) == batch["label"]
    return {
        "loss": F.cross_entropy(logits, batch["label"], reduction="none"),
        "right": right.float(),
    }


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return F.relu(y, inplace=True)


class ResNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1)),
            *(Residual(8, 8, 1), Residual(8, 16, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            *(nn.Dropout(dropout), nn.Linear(16, CLASSES)),
        )

    def forward(self, batch, knobs):
        return classified(self.layers(batch["image"]), batch)


class UNet(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()

        def block(inputs, outputs):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
            return nn.Sequential(
                convolution, nn.GroupNorm(2, outputs), nn.SiLU(), nn.Dropout2d(dropout)
            )

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 8)])
        self.up = nn.ModuleList([block(16, 8), block(8, 4)])
        self.widen, self.out = nn.ConvTranspose2d(8, 4, 2, 2), nn.Conv2d(4, 1, 1)

    def forward(self, batch, knobs):
        fine = self.down[0](batch["image"])
        middle = self.down[1](F.max_pool2d(fine, 2))
        x = self.down[2](F.avg_pool2d(middle, 2))
        x = self.up[0](torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), middle], 1))
        x = self.out(self.up[1](torch.cat([self.widen(x), fine], 1)))
        target = (batch["image"][:, :1] > 0.5).float()
        return {"loss": F.binary_cross_entropy_with_logits(x, target)}


class Lstm(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 8, padding_idx=0)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, bidirectional=True, dropout=dropout)
        self.head = nn.Linear(16, CLASSES)

    def forward(self, batch, knobs):
        states, _ = self.lstm(self.embed(batch["tokens"]))
        last = states[torch.arange(len(states)), batch["mask"].sum(1) - 1]
        return classified(self.head(last), batch)


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.places = (
            nn.Embedding(VOCABULARY, 16),
            nn.Parameter(torch.randn(LENGTH, 16)),
        )
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, CLASSES)

    def forward(self, batch, knobs):
        x = self.embed(batch["tokens"]) + self.places
        x = self.encoder(x, src_key_padding_mask=batch["mask"] == 0)
        return classified(self.head(x[:, 0]), batch)


class Transformers(nn.Module):
    """Holds one of transformers' models, and returns the loss that it computes itself."""

    def __init__(self, kind: str, dropout=0.0):
        super().__init__()
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        sizes["num_hidden_layers"] = 2
        words = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        name, settings = {
            "GPT2": (
                "LMHeadModel",
                {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": LENGTH, **words}
                | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout),
            ),
            "Llama": (
                "ForCausalLM",
                {**sizes, **words, "num_key_value_heads": 1, "attention_dropout": dropout},
            ),
            "Bert": ("ForMaskedLM", {**sizes, **words, **rates}),
            "ViT": (
                "ForImageClassification",
                {**sizes, **rates, "image_size": 16, "patch_size": 4, "num_labels": CLASSES},
            ),
            "ConvNext": (
                "ForImageClassification",
                {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1], "patch_size": 2}
                | {"drop_path_rate": dropout, "num_labels": CLASSES},
            ),
            "Whisper": (
                "ForConditionalGeneration",
                {"d_model": 16, "num_mel_bins": 8, "dropout": dropout, **words}
                | {"max_source_positions": 10, "max_target_positions": LENGTH}
                | {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
                | {
                    f"{side}_{key}": value
                    for side in ("encoder", "decoder")
                    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
                },
            ),
        }[kind]
        config = getattr(transformers, f"{kind}Config")(**settings)
        self.kind, self.model = kind, getattr(transformers, kind + name)(config)

    def forward(self, batch, knobs):
        # Each example has as many labels as the next, so the mean is the same on any layout.
        tokens, mask = batch["tokens"], batch["mask"]
        labels = tokens.masked_fill(torch.arange(LENGTH) >= 6, -100)
        if self.kind in ("ViT", "ConvNext"):
            outputs = self.model(pixel_values=batch["image"], labels=batch["label"])
        elif self.kind == "Whisper":
            outputs = self.model(input_features=batch["sound"], labels=labels)
        else:
            outputs = self.model(input_ids=tokens, attention_mask=mask, labels=labels)
        return {"loss": outputs.loss}
