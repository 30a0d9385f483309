# AdamW whose two moments take 16 bits each.
name: adam_bf16
