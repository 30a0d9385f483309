# AdamW, unless the model is a LightningModule that configures its own.
defaults: [adamw, _self_]
name: null
