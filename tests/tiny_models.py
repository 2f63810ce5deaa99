"""Tiny random models of real architectures, with weights so large that a leak between documents shows."""

import torch
import transformers

DECODERS = ["gpt2", "llama", "gpt_neox", "opt", "qwen2", "mistral", "gemma2", "gemma3_text"]
ENCODERS = ["bert", "roberta", "distilbert", "modernbert"]
SIZES = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "hidden_dim": 32,
    "ffn_dim": 32,
    "word_embed_proj_dim": 32,
    "local_attention": 4,
    "initializer_range": 0.2,
}


def tiny_model(name, attention="eager", *, head=None, seed=0, **config):
    """`name` is a model type ("gpt2", "bert") or a class's name. It is in evaluation mode and has no dropout.

    `head` is the end of an auto class's name, such as "ForTokenClassification", or "" for none. The default is
    the language-model head. The vocabulary has 128 tokens and windows are 4 wide, unless `config` says otherwise.
    """
    kind = getattr(transformers, name) if name[0].isupper() else None
    config_class = kind.config_class if kind else transformers.CONFIG_MAPPING[name]
    defaults = config_class()
    options = {key: value for key, value in SIZES.items() if hasattr(defaults, key)}
    options |= {
        key: 0.0 for key, value in vars(defaults).items() if "drop" in key and isinstance(value, float)
    }
    options |= {
        key: 1 for key, value in vars(defaults).items() if key.endswith("token_id") and (value or 0) > 9
    }
    if name in ("mistral", "gemma2", "gemma3_text"):
        options["sliding_window"] = 4
    if name == "gemma3_text":
        options["layer_types"] = ["sliding_attention", "full_attention"]
    built = config_class(**options | config, attn_implementation=attention)
    if head is None:
        head = "ForMaskedLM" if config_class in transformers.MODEL_FOR_MASKED_LM_MAPPING else "ForCausalLM"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return (kind(built) if kind else getattr(transformers, f"AutoModel{head}").from_config(built)).eval()
