"""Turns examples into the passages that one model should see, and those into batches."""

import inspect
import itertools
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...recommendation.roles import is_causal_lm
from ...utils.errors import warn
from .examples import Chat, Example

Batch = dict[str, Tensor]
Passage = str | tuple[str, str]

_BATCH_SIZE, _BATCH_TOKENS = 32, 1024
_PROBE_CHARACTERS = 8192  # from which the characters in a token are estimated
_RUN, _REPEATED_SHARE = 32, 0.75  # in characters; chats may share a long system prompt
_OVERSHOOT = 1.15  # so that most passages fill their length


class TextBatcher:
    """A causal language model gets running text; any other, one example in each row."""

    def __init__(self, model: Any, tokenizer: Any, length: int) -> None:
        if tokenizer is None:
            raise ValueError("the model has no tokenizer to read it with; add its files")
        self._tokenizer, self.is_running = tokenizer, is_causal_lm(model)
        self.length = min(length, tokenizer.model_max_length, max_positions(model) or length)
        self._arguments = inspect.signature(model.forward).parameters
        self._takes_pairs = model.base_model is not model and not model.can_generate()
        self._is_classifier = type(model).__name__.endswith("ForSequenceClassification")
        self._has_warned = False

    def passages(self, examples: Iterable[Example]) -> Iterator[Passage]:
        texts: Iterator[Passage] = itertools.chain.from_iterable(map(self._rendered, examples))
        head, characters = [], 0
        while characters < _PROBE_CHARACTERS and (text := next(texts, None)) is not None:
            head.append(text)
            characters += len(text if isinstance(text, str) else "".join(text))
        width = self._width_for(head)
        texts = itertools.chain(head, texts)
        return _running(texts, width) if self.is_running else _separate(texts, width)

    def size_of(self, passage: Passage) -> int:
        return len(self._encode(passage)["input_ids"])

    def batches(self, passages: Sequence[Passage]) -> list[Batch]:
        """Batch passages of like length together, so that little is padding."""
        rows = [row for row in map(self._encode, passages) if len(row["input_ids"]) > 1]
        if self.is_running:
            return [{"input_ids": torch.tensor([row["input_ids"]])} for row in rows]
        groups: list[list[Any]] = []
        can_pad = self._tokenizer.pad_token_id is not None
        for row in sorted(rows, key=lambda row: len(row["input_ids"])):
            most = min(_BATCH_SIZE, _BATCH_TOKENS // len(row["input_ids"])) if can_pad else 1
            if not groups or len(groups[-1]) >= most:
                groups.append([])
            groups[-1].append(row)
        padded = (self._tokenizer.pad(g, padding=can_pad, return_tensors="pt") for g in groups)
        return [{k: v for k, v in batch.items() if k in self._arguments} for batch in padded]

    def epoch(self, passages: Sequence[Passage], generator: random.Random) -> Iterator[Batch]:
        """Yield all passages once, in random batches for training.

        A classifier is sure of the texts that it was trained on. So half of its texts are spliced
        from fragments of two, which show what it does in doubtful cases.
        """
        order = generator.sample(passages, len(passages))
        for index in range(1, len(order), 2) if self._is_classifier else ():
            first, second = order[index], generator.choice(passages)
            if isinstance(first, str) and isinstance(second, str):
                order[index] = f"{_fragment(first, generator)} {_fragment(second, generator)}"
        for start in range(0, len(order), chunk := 32 * _BATCH_SIZE):
            batches = self.batches(order[start : start + chunk])
            yield from generator.sample(batches, len(batches))

    def _encode(self, passage: Passage) -> Any:
        texts = [passage] if isinstance(passage, str) else passage
        start = self._tokenizer.bos_token  # a chat template may have written it already
        return self._tokenizer(
            *(text.encode(errors="replace").decode() for text in texts),  # JSON may halve an emoji
            add_special_tokens=not (self.is_running and start and texts[0].startswith(start)),
            truncation=True,
            max_length=self.length,
        )

    def _rendered(self, example: Example) -> list[Passage]:
        if isinstance(example, tuple):
            return [example] if self._takes_pairs else list(example)
        return [example if isinstance(example, str) else self._chat_text(example)]

    def _chat_text(self, chat: Chat) -> str:
        if self._tokenizer.chat_template:
            try:
                return self._tokenizer.apply_chat_template(chat, tokenize=False).strip()
            except Exception as error:  # a template is a program, and can raise anything
                if not self._has_warned:
                    warn(f"the model's template refuses some chats ({error}); their text is used.")
                self._has_warned = True
        return "\n".join(message["content"] for message in chat)

    def _width_for(self, head: Sequence[Passage]) -> int:
        """Return how many characters fill a passage, in this language and with this tokenizer."""
        text = "\n".join(p if isinstance(p, str) else "\n".join(p) for p in head)
        text = text[:_PROBE_CHARACTERS].encode(errors="replace").decode()
        tokens = len(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        return max(2, round(_OVERSHOOT * self.length * len(text) / max(tokens, 1)))


class RunningText:
    """Contains any passage that mostly repeats the given ones, wherever each was cut."""

    def __init__(self, passages: Iterable[str]) -> None:
        self._runs = {
            line[start : start + _RUN]
            for passage in passages
            for line in passage.split("\n")
            for start in range(max(1, len(line) - _RUN + 1))
        }

    def __contains__(self, passage: Any) -> bool:
        runs = [
            line[max(0, min(start, len(line) - _RUN)) :][:_RUN]
            for line in passage.split("\n")
            for start in range(0, len(line), _RUN)
        ]
        repeated = sum(len(run) for run in runs if run in self._runs)
        return repeated >= _REPEATED_SHARE * sum(map(len, runs))


def max_positions(model: Any) -> int | None:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def _running(texts: Iterable[Any], width: int) -> Iterator[str]:
    """Join the texts, a line each, and cut the result into passages."""
    rest, is_first = "", True
    for text in texts:
        rest = f"{rest}\n{text}" if rest else text
        if len(rest) > width:
            *whole, rest = _cut(rest, width)
            is_first = False
            yield from whole
    if rest and (is_first or 2 * len(rest) > width):
        yield rest


def _separate(passages: Iterable[Passage], width: int) -> Iterator[Passage]:
    for passage in passages:
        if isinstance(passage, str):
            yield from _cut(passage, width)
        else:
            yield passage[0][:width], passage[1][:width]


_SPACE = re.compile(r"\s+")


def _cut(text: str, width: int) -> Iterator[str]:
    """Yield pieces of `width` characters, or up to a space soon after, and then the rest."""
    start = 0
    while len(text) - start > width:
        space = _SPACE.search(text, start + width, start + width + width // 8 + 1)
        end, following = space.span() if space else (start + width, start + width)
        if following == len(text):
            break
        yield text[start:end]
        start = following
    yield text[start:]


def _fragment(text: str, generator: random.Random) -> str:
    """Return a random run of a quarter to three quarters of the words."""
    words = text.split()
    count = max(1, round(len(words) * generator.uniform(0.25, 0.75)))
    start = generator.randint(0, max(0, len(words) - count))
    return " ".join(words[start : start + count])
