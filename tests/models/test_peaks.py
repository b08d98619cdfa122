"""`context=` against the peaks of real passes on the CPU, family by family."""

import pytest
import torch

from rankmap.models._demand import demand_of
from rankmap.models._size import measure
from tests.models.families import planned_types, tiny_model
from tests.models.peaks import peak_of

STATE_SPACES = "mamba mamba2 falcon_mamba bamba jamba zamba2 falcon_h1 nemotron_h"
ENCODER_DECODERS = "t5 mt5 umt5 longt5 bart mbart pegasus marian m2m_100 t5gemma"
OTHERS = "falcon gpt2 opt bloom mpt"
# What a family needs for a pass with a cache.
SETTINGS = {"dory": {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1}}


def planned(model, context, batch):
    """The cache and the working memory on the CPU."""
    demand = demand_of(measure(model, None, None, None), 1, context, batch).on_cpu()
    return demand.nbytes - demand.sized.total


def measured(model, context, batch, **options):
    ids = torch.randint(3, 100, (batch, context), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1:, :5] = 0
    if model.config.is_encoder_decoder:  # either side may have nearly all of the context
        return peak_of(model, ids, attention_mask=mask, decoder_input_ids=ids, use_cache=True)
    options |= {"max_new_tokens": 1, "do_sample": False, "use_cache": True}
    return peak_of(model.generate, ids, attention_mask=mask, **options)


def built(kind, dtype=torch.float32, attention=None, **settings):
    model = tiny_model(kind, **settings)
    return model._from_config(model.config, dtype=dtype, attn_implementation=attention).eval()


@pytest.mark.parametrize(
    ("kind", "context", "batch", "settings"),
    [
        *(
            (kind, 500, 3, {})
            for kind in ("llama", "mamba2", "bamba", "falcon", "qwen3_next", "t5")
        ),
        *((kind, 1000, 1, {}) for kind in ("llama", "gemma3_text", "falcon", "qwen3_next", "t5")),
        ("falcon", 500, 1, {"alibi": True}),
        ("llama", 500, 1, {"attention": "eager"}),
        ("llama", 4, 64, {"vocab_size": 20000}),  # the logits make the peak
        ("mamba2", 100, 2, {"chunk_size": 256}),  # the tokens are padded to a chunk
        # In these, the CPU's conversions to float32 make the peak.
        *((kind, 400, 3, {"dtype": torch.bfloat16}) for kind in ("glm4_moe", "inkling_text")),
        # These loop, so they are extended from passes in which the mask doesn't yet make the peak.
        ("jamba", 3000, 2, {"mamba_d_state": 2}),
        ("qwen3_next", 4500, 2, {}),
    ],
)
def test_the_need_is_that_of_a_real_pass(kind, context, batch, settings):
    model = built(kind, **settings)
    assert 0.98 <= planned(model, context, batch) / measured(model, context, batch) <= 1.25


@pytest.mark.parametrize(("kind", "batch"), [("mistral", 1), ("mistral", 2), ("gemma3_text", 2)])
def test_the_need_is_that_of_a_prompt_read_in_chunks(kind, batch):
    model = built(kind, sliding_window=512)
    peak = measured(model, 3 * 4096, batch, prefill_chunk_size=4096)
    assert 0.98 <= planned(model, 3 * 4096, batch) / peak <= 1.25


@pytest.mark.slow
def test_every_family_is_within_2_percent_or_refused():
    kinds = dict.fromkeys(planned_types() + f"{STATE_SPACES} {ENCODER_DECODERS} {OTHERS}".split())
    ratios, refusals = {}, {}
    for kind in kinds:
        model = built(kind, **SETTINGS.get(kind, {}))
        try:
            need = planned(model, 400, 3)
        except ValueError as error:
            refusals[kind] = str(error)
            continue
        ratios[kind] = need / measured(model, 400, 3)
    low, high = min(ratios.values()), max(ratios.values())
    print(f"{len(ratios)} answered, at {low:.3f} to {high:.3f} of the peak; refused: {[*refusals]}")
    assert {kind: ratio for kind, ratio in ratios.items() if not 0.98 <= ratio <= 1.25} == {}
    assert sorted(ratios.values())[len(ratios) // 2] <= 1.05
    assert all("can't be run without its weights" in each for each in refusals.values())
    assert len(ratios) >= max(140, 0.97 * len(kinds)), refusals
