"""The models that the tests use. The named ones come from Hugging Face."""

BERT = "google-bert/bert-base-uncased"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
T5 = "google-t5/t5-small"


def small_llama(head="LlamaForCausalLM", seed=0, **settings):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 90, "num_hidden_layers": 2, "vocab_size": 101}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "pad_token_id": 99}
    torch.manual_seed(seed)
    return getattr(transformers, head)(transformers.LlamaConfig(**sizes | heads | settings))
