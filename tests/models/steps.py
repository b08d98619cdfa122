"""Steps that run both for real, on the stand-in or a GPU, and as dry runs."""

import gc
from functools import partial
from unittest import mock

import torch
import transformers
from torch import nn

SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 2, "vocab_size": 8000}
SIZES |= {"num_attention_heads": 8}


def mlp(device, optimizer="Adam", autocast=False, **options):
    with device:
        blocks = [(nn.Linear(2048, 2048), nn.GELU(), nn.Dropout(0.1)) for _ in range(3)]
        model = nn.Sequential(*(part for block in blocks for part in block), nn.RMSNorm(2048))
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1, **options)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(torch.randn(6000, 2048, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def encoder(device, autocast=False):
    layer = nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)
    padding = torch.zeros(16, 501, dtype=torch.bool, device=device)
    with torch.autocast("cuda", enabled=autocast):
        output = model(torch.randn(16, 501, 512, device=device), src_key_padding_mask=padding)
    output.sum().backward()


def serving(device):
    model = nn.Sequential(nn.Linear(1024, 4096), nn.LayerNorm(4096), nn.Softmax(-1)).cuda()
    with torch.inference_mode():
        model(torch.ones(8, 512, 1024).cuda()).cpu()


def neighbours(device):
    features = torch.randn(20_000, 8, device=device, requires_grad=True)
    near = torch.randint(20_000, (20_000, 100), device=device)
    (features[near].sum() * (near > 5).sum()).backward()


def language_model(device, kind, dtype="float32", autocast=False, checkpointing=False, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(100, (8, 1024)).to(device)
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


STEPS = {
    "Adam": mlp,
    "fused AdamW, autocast": partial(mlp, optimizer="AdamW", autocast=True, fused=True),
    "SGD with momentum": partial(mlp, optimizer="SGD", momentum=0.9),
    "encoder": encoder,
    "encoder, autocast": partial(encoder, autocast=True),
    "serving": serving,
    "neighbours": neighbours,
    "Llama": partial(language_model, kind="llama", num_key_value_heads=2),
    "Llama in bfloat16": partial(
        language_model, kind="llama", dtype="bfloat16", num_key_value_heads=2
    ),
    "Llama, autocast": partial(language_model, kind="llama", autocast=True),
    "a window": partial(language_model, kind="mistral", dtype="bfloat16", sliding_window=64),
    "GPT-2": partial(language_model, kind="gpt2"),
    "GPT-2, eager": partial(
        language_model, kind="gpt2", attn_implementation="eager", vocab_size=100
    ),
}


def real_peak(step):
    """What is allocated and what is reserved, from an empty allocator."""
    gc.collect()
    torch.cuda.init()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.memory_reserved() <= 2 << 20  # bitsandbytes keeps a table
    step(torch.device("cuda", torch.cuda.current_device()))
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def trainer(folder, training, context, batch, parts=1, **loading):
    """transformers' own Trainer, for two steps, on the model that a folder holds."""
    import peft

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **loading)
    if "quantization_config" in loading:
        peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if training.lora:
        targets = training.lora_targets and list(training.lora_targets)
        config = peft.LoraConfig(r=training.lora, target_modules=targets, lora_dropout=0.1)
        model = peft.get_peft_model(model, config)
    tokens = torch.ones(context, dtype=torch.long)
    arguments = transformers.TrainingArguments(
        f"{folder}/output",
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=parts,
        max_steps=2,
        optim={"adamw": "adamw_torch", "sgd": "sgd"}[training.optimizer],
        gradient_checkpointing=training.checkpointing,
        bf16=training.autocast == "bfloat16",
        save_strategy="no",
        disable_tqdm=True,
    )
    items = [{"input_ids": tokens, "labels": tokens}] * (2 * batch * parts)
    # Idle kernels would give a wrong answer to whether each row is one sequence.
    with mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None):
        transformers.Trainer(model, arguments, train_dataset=items).train()


def save_small(folder, kind="llama", has_weights=False, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    with torch.device("cpu" if has_weights else "meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    (model if has_weights else config).save_pretrained(folder)
    return str(folder)
