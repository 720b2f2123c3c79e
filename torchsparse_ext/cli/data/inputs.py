"""The batches for one model: from the user's data, made up, or of a shape to be timed."""

import inspect
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...recommendation.roles import SOUND_INPUTS, is_causal_lm
from ...utils.errors import located
from . import stand_ins
from .media import ImageBatcher, SoundBatcher
from .reading import read_examples
from .sampling import Amount, Split, draw
from .text import Batch, RunningText, TextBatcher, max_positions

_MAX_EXAMPLES, _TRAINING_EXAMPLES = 2048, 32768
_CALIBRATION_PASSAGES, _EXAMPLES_FOR_A_PASSAGE = 32, 16
_SAMPLES_SHAPE = 8, 64
OWN_SAMPLES = "the model's own samples"
_TIMED_TOKENS, _DECODED_TOKENS = 128, 32


class Data(NamedTuple):
    calibration: list[Batch]
    held_out: list[Batch]  # empty if there is too little
    training: Callable[[], Iterator[Batch]]  # endless, and without the held-out examples
    for_trials: Sequence[Batch] = ()  # held out as well, for a search to choose by


class Inputs:
    """Each batch is a dict of all the keyword arguments that the model needs."""

    def __init__(self, model: Any, source: Any, length: int) -> None:
        """`source` has the model's `tokenizer`, `image_processor` and `feature_extractor`."""
        self.model, self._source, self._length = model, source, length
        self._main = model.main_input_name

    def read(
        self,
        path: Path,
        columns: Sequence[str],
        samples: int | None,
        *,
        thorough: bool,
        trains: bool,
        searches: bool = False,
    ) -> Data:
        """Split a file or folder. If `thorough`, enough is held out to verify a fidelity."""
        with located(str(path)):
            batcher = self._batcher
            wanted = self._calibration_amount(samples or _CALIBRATION_PASSAGES)
            held_out = each = self._held_out_amount(thorough)
            if searches:
                held_out = Amount(2 * each.examples, 2 * each.size)
            count = wanted.examples + held_out.examples + trains * _TRAINING_EXAMPLES
            items = self._draw(path, columns, count)
            if trains:  # most examples are then worth more as lessons
                held_out = held_out._replace(examples=min(held_out.examples, len(items) // 5 + 1))
            is_running = isinstance(batcher, TextBatcher) and batcher.is_running
            index = RunningText if is_running else set
            split = Split(items, wanted, held_out, batcher.size_of, index)
            if not (calibration := self._usable(batcher.batches(split.calibration))):
                raise ValueError("it is too short to calibrate on; give a few pages of text")
            last, tried = split.held_out, []
            if searches:
                last = each.first_of(last[: len(last) // 2], batcher.size_of)
                repeats = index(last)
                tried = [item for item in split.held_out[len(last) :] if item not in repeats]
            kept_back, for_trials = (self._usable(batcher.batches(part)) for part in (last, tried))
        return Data(calibration, kept_back, partial(self._endless, split.training), for_trials)

    def read_all(self, path: Path, columns: Sequence[str], samples: int | None) -> list[Batch]:
        """Return a sample of a file or folder, for measuring: what `read` calibrates on last."""
        with located(str(path)):
            amount = Amount(samples) if samples else self._held_out_amount(thorough=True)
            drawn = self._draw(path, columns, amount.examples, from_end=True)
            items = amount.first_of(drawn, self._batcher.size_of)
            if not (batches := self._usable(self._batcher.batches(items))):
                raise ValueError("it is too short to measure on; give a few pages of text")
        return batches

    def written_by_model(self, samples: int | None) -> Data:
        """Return a causal language model's own samples, as data to calibrate and choose on."""
        count = samples or _CALIBRATION_PASSAGES
        ids = stand_ins.own_samples(self.model, self._source.tokenizer, 3 * count, self._length)
        batches = [{"input_ids": row} for row in ids.split(1)]
        return Data(
            batches[::3], batches[1::3], partial(itertools.cycle, batches[::3]), batches[2::3]
        )

    def made_up(self, writer: Any) -> tuple[list[Batch], str]:
        """Return batches that need no data, and what they are. `writer` is a language model."""
        if is_causal_lm(self.model):
            ids = stand_ins.own_samples(writer, self._source.tokenizer, *_SAMPLES_SHAPE)
            return [{"input_ids": rows} for rows in ids.split(4)], OWN_SAMPLES
        if self._main == "input_ids" and self._source.tokenizer is not None:
            batches, what = (
                self._batcher.batches(stand_ins.sentences()),
                "built-in English sentences",
            )
        elif self._main == "pixel_values" and self._source.image_processor is not None:
            batches, what = self._batcher.batches(stand_ins.pictures(32)), "drawn pictures"
        elif (
            self._main in SOUND_INPUTS and (extractor := self._source.feature_extractor) is not None
        ):
            sounds = stand_ins.sounds(4, extractor.sampling_rate)
            batches, what = self._batcher.batches(sounds), "synthetic sounds"
        else:
            return [self.of_shape((16, 32) if self._main == "input_ids" else (8,))], "random inputs"
        return list(map(self._completed, batches)), what

    def of_shape(self, shape: Sequence[int] | None) -> Batch:
        """Return a batch with random values. Sizes that `shape` leaves out are the usual ones."""
        positions = max_positions(self.model) if self._main == "input_ids" else None
        usual = self._usual_shape(positions)
        if shape and len(shape) > len(usual):
            example = "x".join(map(str, usual))
            raise ValueError(f"this model's input has {len(usual)} sizes, as in {example}")
        full = (*(shape or ()), *usual[len(shape or ()) :])
        if self._main != "input_ids":
            values = torch.randn(full, generator=torch.Generator().manual_seed(0))
            return self._completed({self._main: values})
        if positions and full[1] > positions:
            raise ValueError(f"the model takes up to {positions} tokens, found {full[1]}")
        return self._completed({"input_ids": stand_ins.random_tokens(self.model, *full)})

    @torch.no_grad()
    def check_runs(self, batch: Batch, what: str) -> None:
        try:
            self.model(**batch)
        except Exception as error:  # a model that needs other inputs can raise anything
            raise ValueError(
                f"{type(self.model).__name__} does not run on {what} ({error})"
            ) from None

    @cached_property
    def _batcher(self) -> Any:
        if self._main == "input_ids":
            return TextBatcher(self.model, self._source.tokenizer, self._length)
        if self._main == "pixel_values":
            return ImageBatcher(self._source.image_processor)
        if self._main in SOUND_INPUTS:
            return SoundBatcher(self._source.feature_extractor)
        raise ValueError(f"the model reads {self._main}, which no file can give; work in Python")

    def _draw(
        self, path: Path, columns: Sequence[str], count: int, from_end: bool = False
    ) -> list[Any]:
        sample: Any = partial(draw, count=count, from_end=from_end)
        if isinstance(self._batcher, TextBatcher):
            items: list[Any] = sample(self._batcher.passages(read_examples(path, columns)))
        elif columns:
            raise ValueError(f"the model reads {self._batcher.noun}; leave --column out")
        else:
            items = self._batcher.merge_copies(sample(self._batcher.files(path)))
        if not items:
            raise ValueError("it is empty; give a few pages of text like the model's input")
        return items

    def _calibration_amount(self, samples: int) -> Amount:
        """Return so many pictures, recordings or passages, or as many tokens in short examples."""
        if not isinstance(self._batcher, TextBatcher) or self._batcher.is_running:
            return Amount(samples)
        return Amount(_EXAMPLES_FOR_A_PASSAGE * samples, samples * self._batcher.length)

    def _held_out_amount(self, thorough: bool) -> Amount:
        if isinstance(self._batcher, SoundBatcher):
            return Amount(64 if thorough else 8)
        if isinstance(self._batcher, ImageBatcher):
            return Amount(512 if thorough else 64)
        if self._batcher.is_running:  # every token is an answer
            return Amount(_MAX_EXAMPLES, 8192 if thorough else 1024)
        return Amount(_MAX_EXAMPLES, 32768 if thorough else 8192)

    def _endless(self, items: Sequence[Any]) -> Iterator[Batch]:
        generator = random.Random(0)
        epochs = (self._batcher.epoch(items, generator) for _ in itertools.count())
        return map(self._completed, itertools.chain.from_iterable(epochs))

    def _usable(self, batches: list[Batch]) -> list[Batch]:
        batches = list(map(self._completed, batches))
        for batch in batches[:1]:
            what = getattr(self._batcher, "noun", "text")
            self.check_runs({name: value[:1] for name, value in batch.items()}, f"{what} alone")
        return batches

    def _usual_shape(self, positions: int | None) -> tuple[int, ...]:
        if self._main == "input_ids":
            return 1, min(_TIMED_TOKENS, max(1, (positions or 2 * _TIMED_TOKENS) // 2))
        if self._main == "pixel_values":
            return 1, *self._image_shape()
        rate = self._batcher.processor.sampling_rate
        return tuple(self._batcher.batches(stand_ins.sounds(1, rate))[0][self._main].shape)

    def _image_shape(self) -> tuple[int, ...]:
        if (processor := self._source.image_processor) is not None:
            (batch,) = ImageBatcher(processor).batches(stand_ins.pictures(1))
            return tuple(batch["pixel_values"].shape[1:])
        config = getattr(self.model.config, "vision_config", self.model.config)
        side = getattr(config, "image_size", 224)
        return getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)

    def _completed(self, batch: Batch) -> Batch:
        """Add what else the model needs: a decoder's tokens, or the pictures for a text."""
        model, arguments = self.model, inspect.signature(self.model.forward).parameters
        batch = {name: value for name, value in batch.items() if name in (*arguments, self._main)}
        if self._main == "input_ids" and "pixel_values" in arguments and not model.can_generate():
            batch["pixel_values"] = self._pictures(len(batch["input_ids"]))
        if model.config.is_encoder_decoder and "decoder_input_ids" in arguments:
            batch |= self._decoder_inputs(batch)
        return batch

    def _pictures(self, count: int) -> torch.Tensor:
        if (processor := self._source.image_processor) is not None:
            return ImageBatcher(processor).process(stand_ins.pictures(count))["pixel_values"]
        return torch.randn(count, *self._image_shape(), generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def _decoder_inputs(self, batch: Batch) -> Batch:
        """Return the same text for the decoder, or what the model says to a picture or a sound."""
        if self._main == "input_ids":
            return {f"decoder_{k}": batch[k] for k in ("input_ids", "attention_mask") if k in batch}
        model, first = self.model, batch[self._main]
        start = torch.full((len(first), 1), model.config.decoder_start_token_id or 0)
        if not model.can_generate():
            return {"decoder_input_ids": start}
        most = min(_DECODED_TOKENS, getattr(model.config, "max_target_positions", 64) // 2)
        options = {"max_new_tokens": most, "do_sample": False, "num_beams": 1}
        said = model.generate(
            first.to(model.device, model.dtype), return_dict_in_generate=True, **options
        )
        return {"decoder_input_ids": said["sequences"].cpu()}
