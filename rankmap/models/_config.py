"""Refusing a config whose sizes can't be meant, before anything is built from it."""

import re
from collections.abc import Mapping
from typing import Any

MAX_DEPTH = 32
# The end of a key, and the least and the most that it may be. The first row that matches counts.
_RANGES = [
    (re.compile(f"(^|_)({ending})$"), least, most)
    for ending, least, most in (
        ("bits", 1, 64),
        ("group_size|window|window_size|position_embeddings|chunk_size", -1, 1 << 32),
        ("hidden_layers|n_layers?|num_layers|(en|de)coder_layers|depth", 0, 4096),
        ("experts|heads|n_head", 0, 1 << 16),
        ("vocab_size|n_positions", 0, 1 << 26),
        ("(hidden|intermediate|ffn|head|embedding)_size|(head|embed|ffn|hidden)_dim", 0, 1 << 22),
        ("d_model|d_ff|d_kv|n_embd|n_inner|lora_rank", 0, 1 << 22),
    )
]
# Some of transformers' own configs have -1 in these, for a part that is left out or worked out.
_MAY_BE_UNSET = re.compile("vocab_size|experts|embedding_size")
_NEVER_ZERO = ("hidden_size", "num_attention_heads", "n_embd", "d_model")
_TOKEN = re.compile(r'"((?:[^"\\]|\\.)*)"(\s*:)?|[][{}]')


def check_depth(name: str, text: str) -> None:
    """On the text, since json itself gives up with no word of where."""
    depth, key = 0, ""
    for token in _TOKEN.finditer(text):
        if token[2] and depth == 1:
            key = token[1]
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MAX_DEPTH:
            raise _wrong(name, f"{key[:80]!r} is nested deeper than {MAX_DEPTH} levels")


def check_sizes(name: str, settings: Mapping[Any, Any], path: str = "") -> None:
    for key, value in settings.items():
        where = f"{path}{key}"
        if where.count(".") > MAX_DEPTH:
            raise _wrong(name, f"{where.split('.')[0]!r} is nested deeper than {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            if key not in ("label2id", "id2label"):  # whose keys are anybody's words
                check_sizes(name, value, f"{where}.")
        elif limits := next((row for row in _RANGES if row[0].search(str(key))), None):
            _, least, most = limits
            least = 1 if not path and key in _NEVER_ZERO else least
            for each in value if isinstance(value, list) else [value]:
                is_unset = each == -1 and path and _MAY_BE_UNSET.search(key)
                if type(each) in (int, float) and not least <= each <= most and not is_unset:
                    limit = f"it must be from {max(least, 0)} to {most:,}"
                    raise _wrong(name, f"{where[:200]} is {each!r:.40}; {limit}")


def _wrong(name: str, fault: str) -> ValueError:
    return ValueError(f"{name!r} has a wrong config.json: {fault}.\nCorrect that file.")
