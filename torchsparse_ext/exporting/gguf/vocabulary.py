"""A Hugging Face tokenizer as llama.cpp's vocabulary.

llama.cpp has its splitting rules built in, by name. A tokenizer gets a name only if its normalizer
and pre-tokenizer are that very rule.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gguf import TokenType

from ...utils.errors import and_more
from .architectures import Metadata

Json = dict[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's stand-in
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SYMBOLS_AND_SPACES = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _CONTRACTIONS + r"\p{N}{1,3}" + _SYMBOLS_AND_SPACES
_QWEN2 = _CONTRACTIONS + r"\p{N}" + _SYMBOLS_AND_SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By the steps of the pre-tokenizer, and whether a word that is a token skips the merges.
_BYTE_LEVEL_RULES = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_LLAMA3, "bytes"), True): "llama-bpe",
    ((_LLAMA3, "bytes"), False): "smaug-bpe",
    ((_QWEN2, "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
# By the steps of the normalizer and the pre-tokenizer: whether a text gets a leading space.
_SENTENCEPIECE_RULES = {("prefix", "spaces"): True, ("spaces",): False}


class Vocabulary:
    """The metadata of the tokenizer in `folder`, and notes on where llama.cpp's tokens differ."""

    def __init__(self, folder: Path, model: Any, size: int) -> None:
        tokenizer, self.notes = _load(folder), list[str]()
        loaded = json.loads(tokenizer.backend_tokenizer.to_str())
        bpe, added = loaded["model"], loaded["added_tokens"]
        affix = bpe.get("continuing_subword_prefix") or bpe.get("end_of_word_suffix")
        if bpe["type"] != "BPE" or affix or bpe["dropout"]:
            raise _unknown(f"it is a {bpe['type']} model of another kind than Llama's or Qwen's")
        # Transformers 5 takes the rule from the tokenizer's class, which may not be the model's.
        file = folder / "tokenizer.json"
        saved = json.loads(file.read_bytes()) if file.is_file() else loaded
        steps = _steps(saved)
        tokens, types = _tokens(bpe["vocab"], added, size)
        if bpe["byte_fallback"]:
            rule = self._sentencepiece(steps, bpe, tokens, types, added)
        else:
            rule = self._byte_level(steps, bpe, saved["model"].get("ignore_merges", False))
        if steps != _steps(loaded):
            self.notes.append(
                f"The splitting rule is that of tokenizer.json. {type(tokenizer).__name__} has "
                "another of its own, so on some texts Transformers gives other tokens."
            )
        if odd := [t["content"] for t in added if t["lstrip"] or t["rstrip"] or t["single_word"]]:
            self.notes.append(f"llama.cpp keeps the spaces around {odd[0]!r}{and_more(odd)}.")
        if (unknown := tokenizer.unk_token_id) is not None and bpe["byte_fallback"]:
            types[unknown] = TokenType.UNKNOWN
        fields = {"tokens": tokens, "token_type": [*map(int, types)], **rule}
        fields |= _special_tokens(tokenizer, model)
        self.metadata: Metadata = {f"tokenizer.ggml.{key}": v for key, v in fields.items()}
        self.chat_template = tokenizer.chat_template

    def _byte_level(self, steps: tuple[str, ...], bpe: Json, ignores_merges: bool) -> Metadata:
        if steps[:1] == ("NFC",):
            steps = steps[1:]
            self.notes.append("llama.cpp does not compose accents (NFC), as this tokenizer does.")
        if (name := _BYTE_LEVEL_RULES.get((steps, ignores_merges))) is None:
            raise _unknown(f"it splits text by {', then '.join(steps) or 'no rule'}")
        if not bpe["merges"]:
            raise _unknown("it has no merges")
        return {"model": "gpt2", "pre": name, "merges": [*map(" ".join, bpe["merges"])]}

    def _sentencepiece(
        self, steps: tuple[str, ...], bpe: Json, tokens: list[str], types: list[Any], added: Any
    ) -> Metadata:
        """llama.cpp joins any two neighbours that make a token, by that token's score."""
        if (has_prefix := _SENTENCEPIECE_RULES.get(steps)) is None or bpe["ignore_merges"]:
            raise _unknown(f"it splits text by {', then '.join(steps) or 'no rule'}")
        vocab, merges = bpe["vocab"], {tuple(pair) for pair in bpe["merges"]}
        for index, token in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", token):
                types[index] = TokenType.BYTE
            for cut in range(1, len(token)) if types[index] is TokenType.NORMAL else ():
                left, right = pair = token[:cut], token[cut:]
                if left in vocab and right in vocab and pair not in merges:
                    raise _unknown(
                        f"it does not join {left!r} and {right!r}, as SentencePiece does"
                    )
        for byte in range(256):
            if f"<0x{byte:02X}>" not in vocab and (byte > 127 or chr(byte) not in vocab):
                raise _unknown(f"it has no token for the byte {byte}")
        for token in added:  # only normalized text has the stand-in; llama.cpp looks in raw text
            if types[token["id"]] is TokenType.USER_DEFINED and _SPACE in token["content"]:
                if token["normalized"] or token["content"] not in vocab:
                    tokens[token["id"]] = token["content"].replace(_SPACE, " ")
                else:
                    types[token["id"]] = TokenType.NORMAL
        ranks = {left + right: rank for rank, (left, right) in [*enumerate(bpe["merges"])][::-1]}
        scores = [-float(ranks.get(token, len(merges))) for token in tokens]
        if has_prefix:
            self.notes.append(
                "Like SentencePiece, llama.cpp puts a space before every text and after every "
                "special token, even where Transformers leaves it out."
            )
        rule = {"model": "llama", "pre": "default"}
        return rule | {"scores": scores, "add_space_prefix": has_prefix}


def _unknown(cause: str) -> ValueError:
    return ValueError(
        f"llama.cpp is not known to have this tokenizer: {cause}; export to 'onnx' or "
        "'compressed-tensors', which keep the tokenizer's own files"
    )


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # damaged files raise many kinds
        raise ValueError(f"its tokenizer cannot be loaded: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _unknown(f"{type(tokenizer).__name__} has no tokenizer.json")
    return tokenizer


def _steps(tokenizer: Json) -> tuple[str, ...]:
    """Name what the normalizer and the pre-tokenizer do, in order. A regex stands for itself."""
    steps = [*_named(tokenizer.get("normalizer")), *_named(tokenizer.get("pre_tokenizer"))]
    # Gemma's splits at spaces when none are left.
    return ("spaces",) if steps == ["spaces", "at spaces"] else tuple(steps)


def _named(step: Json | None) -> Iterator[str]:
    match step:
        case None:
            pass
        case {"type": "Sequence"}:
            for part in step.get("normalizers", []) + step.get("pretokenizers", []):
                yield from _named(part)
        case {"type": "NFC"}:
            yield "NFC"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            yield from ("words", "bytes") if step.get("use_regex", True) else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            yield "digits"
        case {"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": False}:
            yield rule
        case {"type": "Split", "pattern": {"String": " "}, "invert": False}:
            yield "at spaces"
        case {"type": "Prepend", "prepend": text} if text == _SPACE:
            yield "prefix"
        case {"type": "Replace", "pattern": {"String": " "}, "content": text} if text == _SPACE:
            yield "spaces"
        case {"type": "Metaspace", "split": False, "replacement": text} if text == _SPACE:
            yield from ("spaces",) if step["prepend_scheme"] == "never" else ("prefix", "spaces")
        case _:
            yield json.dumps(step)


def _tokens(vocab: dict[str, int], added: list[Json], size: int) -> tuple[list[str], list[Any]]:
    """Return the text and type of each row of the embedding. Spare rows get unused tokens."""
    entries = {index: (token, TokenType.NORMAL) for token, index in vocab.items()}
    for token in added:
        kind = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        entries[token["id"]] = token["content"], kind
    if max(entries) >= size:
        raise ValueError(
            f"its tokenizer has {max(entries) + 1:,} tokens, and the model only {size:,}; give the "
            "model its own tokenizer, or resize its embedding before compress()"
        )
    rows = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _special_tokens(tokenizer: Any, model: Any) -> Metadata:
    """Return the special ids, and whether a text gets the first and the last of them."""
    stops = model.generation_config.eos_token_id
    stops = [tokenizer.eos_token_id, *(stops if isinstance(stops, list) else [stops])]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None and stop < len(tokenizer)]
    if not stops:
        raise ValueError("its tokenizer has no eos_token, so llama.cpp would guess one; set it")
    start = stops[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    bare, whole = (tokenizer.encode("a", add_special_tokens=adds) for adds in (False, True))
    adds_bos, adds_eos = whole[:1] == [start], whole[-1:] == stops[:1]
    if whole != [start] * adds_bos + bare + stops[:1] * adds_eos:
        raise _unknown("it adds other tokens to a text than bos_token and eos_token")
    ids = {"bos": start, "unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
    ids |= dict(zip(("eos", "eot", "eom"), stops, strict=False))  # llama.cpp stops at each
    found = {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    return found | {"add_bos_token": adds_bos, "add_eos_token": adds_eos}
