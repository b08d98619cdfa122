"""Training runs on real GPUs, and what rankmap predicts for them. See tests/data/training."""

import csv
import io
import json
import tempfile
from contextlib import redirect_stdout
from functools import partial
from typing import NamedTuple

import rankmap
from rankmap._cli import main
from rankmap._core.records import CONTEXT, MIB
from tests.cluster import ROOT


def _decoder(kind, width, inner, layers, heads, **own):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 32000}
    return {"model_type": kind, "max_position_embeddings": 32768} | sizes | own


_GPT2 = {"model_type": "gpt2", "vocab_size": 50257, "n_embd": 768, "n_head": 12}
SHAPES = {
    "Mistral-7B-v0.1": _decoder("mistral", 4096, 14336, 32, 32, sliding_window=4096),
    "Mixtral-8x7B-Instruct-v0.1": _decoder("mixtral", 4096, 14336, 32, 32),
    "Llama-2-70b-hf": _decoder("llama", 8192, 28672, 80, 64, max_position_embeddings=4096),
    "Qwen3-4B": _decoder("qwen3", 2560, 9728, 36, 32, head_dim=128)
    | {"vocab_size": 151936, "tie_word_embeddings": True},
    "distilgpt2": _GPT2 | {"n_layer": 6},
    "Cerebras-GPT-111M": _GPT2
    | {"n_layer": 10, "n_positions": 2048, "activation_function": "gelu"}
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "gpt-neo-125M": {"model_type": "gpt_neo", "hidden_size": 768, "num_layers": 12}
    | {"num_heads": 12, "attention_types": [[["global", "local"], 6]]},
}
_LORA = ["--lora=16", "--lora-targets=q_proj,k_proj,v_proj,o_proj"]
_METHODS = {"full": [], "lora": _LORA, "qlora": [*_LORA, "--bits=4", "--autocast=bfloat16"]}


class Prediction(NamedTuple):
    allocated: int
    device: int  # as the record counts it
    fits: bool
    rule_of_thumb: int  # the weights x 1.5


def runs(source):
    """The rows of "fms" or "xmem", by name. A figure that a run lacks is None."""
    with open(ROOT / f"tests/data/training/{source}.csv") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        row |= {key: int(text) if text.isdigit() else text or None for key, text in row.items()}
    return {"{} {} {}".format(*(r[k] for k in _NAMED_BY[source])): r for r in rows}


_NAMED_BY = {"fms": ("model", "method", "batch"), "xmem": ("model", "optimizer", "batch")}


def config_of(model):
    import transformers

    return transformers.AutoConfig.for_model(**SHAPES[model])


def save_config(model, folder):
    config = config_of(model)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    config.save_pretrained(folder)


def options_of_fit(run):
    """fms ran TRL's trainer on packed sequences, with AdamW in the weights' dtype."""
    common = "--train", "--checkpointing", "--dtype=bfloat16", "--context=4096", "--json"
    machine = f"--simulate=1x{run['card_mib']}MiB"
    return [*common, *_METHODS[run["method"]], f"--batch={run['batch']}", machine]


def predict_fms(run):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        save_config(run["model"], folder)
        main(["fit", folder, *options_of_fit(run)])
    answer = json.loads(printed.getvalue())
    allocated, reserved = answer["peak"]["allocated"], answer["peak"]["reserved"]
    return Prediction(allocated, reserved + CONTEXT, answer["fits"], answer["size"] * 3 // 2)


def xmem_loop(run, device):
    """Four steps in float32. Each step's outputs live through the next forward pass."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(config_of(run["model"]))
    optimizer = getattr(torch.optim, run["optimizer"])(model.to(device).train().parameters())
    for _ in range(4):
        tokens = torch.ones(run["batch"], 128, dtype=torch.long).to(device)
        if run["zero_grad"] == "before_forward":
            optimizer.zero_grad()
        outputs = model(tokens, labels=tokens)
        if run["zero_grad"] == "before_backward":
            optimizer.zero_grad()
        outputs.loss.backward()
        optimizer.step()


def predict_xmem(run):
    import transformers

    with rankmap.testing.simulate(f"1x{run['card_mib']}MiB"):
        peak = rankmap.models.dry_run(partial(xmem_loop, run))
    kind = transformers.AutoModelForCausalLM
    weights = rankmap.models.size_of(config_of(run["model"]), dtype="float32", model_class=kind)
    return Prediction(peak.allocated, peak.reserved, peak.fits, weights * 3 // 2)


PREDICTORS = {"fms": predict_fms, "xmem": predict_xmem}


def had_room(run):
    """Whether a tenth of the card was to spare."""
    return run["device"] is not None and run["device"] <= 0.9 * run["card_mib"] * MIB
