# A causal language model from transformers: model.pretrained=NAME, or model.config.
_target_: twinstep_zoo.huggingface.causal_lm.CausalLM
