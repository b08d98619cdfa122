"""Tiny models of every family in the installed transformers, for tests that sweep them all."""

# ruff: noqa: C408

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# The names that configs have for each size. One that is given to `tiny_config` sets them all.
SYNONYMS = {
    "hidden_size": "d_model n_embd",
    "intermediate_size": "d_ff n_inner ffn_dim ffn_hidden_size intermediate_size_mlp "
    "encoder_ffn_dim decoder_ffn_dim dense_intermediate_size first_dense_intermediate_size "
    "prefix_dense_intermediate_size mlp_only_intermediate_size",
    "num_hidden_layers": "n_layer n_layers num_layers depth num_decoder_layers encoder_layers "
    "decoder_layers",
    "num_attention_heads": "n_head n_heads num_heads swa_num_attention_heads "
    "encoder_attention_heads decoder_attention_heads",
    "num_key_value_heads": "num_kv_heads kv_n_heads swa_num_key_value_heads",
    "head_dim": "d_kv swa_head_dim global_head_dim v_head_dim",
    "vocab_size": "vocab_size_per_layer_input unpadded_vocab_size output_vocab_size",
    "num_experts": "n_routed_experts num_local_experts moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token moe_topk moe_k moe_top_k top_k_experts",
    "moe_intermediate_size": "shared_expert_intermediate_size shared_intermediate_size "
    "shared_experts_intermediate_size expert_ffn_hidden_size moe_shared_expert_intermediate_size",
}
SIZES = {
    **dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, vocab_size=128),
    **dict(num_attention_heads=4, num_key_value_heads=2, pad_token_id=0),
    **dict(bos_token_id=1, eos_token_id=2),
    # Experts
    **dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32, zero_expert_num=2),
    **dict(n_group=1, topk_group=1, num_expert_group=1, first_k_dense_replace=1),
    **dict(num_dense_layers=1, num_dense_blocks=1, moe_layer_start_index=1),
    # Latent, sparse and linear attention
    **dict(q_lora_rank=16, kv_lora_rank=16, o_lora_rank=16, o_groups=2),
    **dict(qk_rope_head_dim=8, qk_nope_head_dim=8, rotary_dim=8),
    **dict(index_n_heads=2, index_num_heads=2, index_head_dim=16),
    **dict(indexer_n_heads=2, indexer_head_dim=16),
    **dict(linear_key_head_dim=16, linear_value_head_dim=16, linear_head_dim=16),
    **dict(linear_num_key_heads=2, linear_num_value_heads=4, linear_num_heads=4),
    # State spaces
    **dict(mamba_n_heads=8, mamba_num_heads=8, mamba_d_state=16, state_size=16, ssm_state_size=16),
    **dict(n_groups=1, mamba_chunk_size=32, chunk_size=32),
    # Others
    **dict(hidden_size_per_layer_input=16, num_kv_shared_layers=0, laurel_rank=8, hc_lowrank=8),
    **dict(ngram_vocab_size_base=128, ple_embed_dim=32),
    # Encoders of images and sound
    **dict(mlp_dim=64, output_channels=16, num_blocks=1, nemo_conv_channels=16),
    **dict(ext_pw_out_channel=64, depthwise_separable_out_channel=64, downsample_hidden_size=16),
    **dict(adapter_in_dim=64, adapter_input_size=64, adapter_out_dim=64, out_hidden_size=64),
}
THREE_AXES = dict(rope_type="default", rope_theta=1e4, mrope_section=[3, 3, 2])
# What a family needs besides, to be valid and to have a layer of each of its kinds.
SPECIAL = {
    "bamba": dict(attn_layer_indices=[1]),
    "cohere_compass_text": dict(rope_parameters={"full_attention": THREE_AXES}),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0)),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": dict(per_layer_config={}),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "longcat_flash": dict(head_dim=8),
    "nemotron_h": dict(num_hidden_layers=4),
    "qwen4_exp_text": dict(indexer_kv_heads=1, indexer_budget=8, indexer_compress_ratio=2),
    "t5": dict(decoder_start_token_id=0),
}
# Where the default config doesn't show them all.
KINDS_OF_LAYERS = {
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"]),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
}
# The first needs timm, and the others draft for a larger model, on its hidden states.
CANNOT_RUN_ALONE = "gemma3n", "gemma4_assistant", "gemma4_unified_assistant"
LISTS_OF_LAYERS = "layer_types", "mlp_layer_types", "layers_block_type"


def planned_types():
    """The model types of the causal LMs that have a tensor-parallel plan."""

    def has_plan(model_type):
        name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]
        config = transformers.CONFIG_MAPPING[model_type]
        parts = config, config.sub_configs.get("text_config")
        planned = any(getattr(part, "base_model_tp_plan", None) for part in parts)
        return planned or getattr(transformers, name)._tp_plan

    types = [each for each in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if each not in CANNOT_RUN_ALONE]
    return list(filter(has_plan, types))


def tiny_config(model_type, **settings):
    """`settings` replace the tiny sizes. Those that the family doesn't have are passed over."""
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_arguments(default, settings))


def tiny_model(model_type, seed=0, **settings):
    config = tiny_config(model_type, **settings)
    torch.manual_seed(seed)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def _arguments(default, settings):
    sizes = SIZES | SPECIAL.get(default.model_type, {}) | settings
    inner = 2 * sizes["hidden_size"]  # of a state space
    sizes.setdefault("head_dim", sizes["hidden_size"] // sizes["num_attention_heads"])
    sizes.setdefault("mamba_d_ssm", inner)
    for name in ("mamba_d_head", "mamba_head_dim"):
        sizes.setdefault(name, inner // sizes["mamba_n_heads"])
    if default.model_type == "mamba2":
        sizes.setdefault("num_heads", inner // sizes["head_dim"])
    if vars(default).get("qk_nope_head_dim"):  # latent attention groups no heads
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    for name, others in SYNONYMS.items():
        sizes = dict.fromkeys(others.split(), sizes[name]) | sizes
    for name in LISTS_OF_LAYERS:
        listed = (vars(default) | KINDS_OF_LAYERS.get(default.model_type, {})).get(name)
        if kinds := list(dict.fromkeys(listed or ())):
            layers = range(sizes["num_hidden_layers"])
            sizes.setdefault(name, [kinds[layer % len(kinds)] for layer in layers])
    for name in default.sub_configs:
        if name not in sizes and (part := getattr(default, name, None)):
            sizes[name] = type(part)(**_arguments(part, settings))
    fields = {field.name for field in dataclasses.fields(default)}
    fields.update(SPECIAL.get(default.model_type, ()))
    if default.is_encoder_decoder:
        fields.add("decoder_start_token_id")
    return {name: value for name, value in sizes.items() if name in fields}
