"""Reads images and sound files, and makes batches of them with the model's own processor."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ...utils.errors import located
from .files import files_in
from .text import Batch

_MAX_SECONDS = 30  # of each recording


class MediaBatcher:
    """What images and sound have in common. An item is a path, or what `decode` makes of one."""

    noun: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    batch_size: ClassVar[int]

    def __init__(self, processor: Any) -> None:
        if processor is None:
            raise ValueError(
                f"the model has no processor to read {self.noun} with; add its "
                "preprocessor_config.json"
            )
        self.processor = processor

    def files(self, path: Path) -> Iterator[Path]:
        found = files_in(path) if path.is_dir() else iter([path])
        found = (file for file in found if file.suffix.lower() in self.suffixes)
        if (first := next(found, None)) is None:
            raise ValueError(
                f"the model does not read text, but {self.noun}; give a folder of "
                f"{', '.join(self.suffixes)} files"
            )
        yield first
        yield from found

    def merge_copies(self, paths: Sequence[Path]) -> list[Path]:
        """Return the paths, with each copy of a file replaced by the first of them."""
        first: dict[bytes, Path] = {}
        return [first.setdefault(_digest(path), path) for path in paths]

    def size_of(self, _: Any) -> int:
        return 1

    def batches(self, items: Sequence[Any]) -> list[Batch]:
        starts = range(0, len(items), self.batch_size)
        return [self._batch(items[start : start + self.batch_size]) for start in starts]

    def epoch(self, paths: Sequence[Path], generator: random.Random) -> Iterator[Batch]:
        order = generator.sample(paths, len(paths))
        for start in range(0, len(order), self.batch_size):
            yield self._batch(order[start : start + self.batch_size])

    def _batch(self, items: Sequence[Any]) -> Batch:
        decoded = []
        for item in items:
            if isinstance(item, Path):
                with located(str(item)):
                    item = self.decode(item)
            decoded.append(item)
        return {k: v for k, v in self.process(decoded).items() if isinstance(v, Tensor)}

    def decode(self, path: Path) -> Any:
        raise NotImplementedError

    def process(self, decoded: list[Any]) -> Any:
        raise NotImplementedError


class ImageBatcher(MediaBatcher):
    noun, batch_size = "images", 8
    suffixes = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

    def decode(self, path: Path) -> Any:
        """Return the picture in RGB, and upright as a viewer shows it."""
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
                if image.mode.startswith("I;16"):  # `convert` would clip it to white
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                return image.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"it cannot be read as an image ({error}); remove it") from None

    def process(self, decoded: list[Any]) -> Any:
        return self.processor(images=decoded, return_tensors="pt")


class SoundBatcher(MediaBatcher):
    noun, batch_size = "sound", 1  # many speech models take no mask for padding
    suffixes = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".aif")

    def decode(self, path: Path) -> Any:
        """Return the start of the recording, in mono and at the model's sampling rate."""
        import soundfile
        import soxr

        try:
            with soundfile.SoundFile(path) as file:
                rate = file.samplerate
                samples = file.read(_MAX_SECONDS * rate, "float32", always_2d=True).mean(1)
        except soundfile.SoundFileError as error:
            raise ValueError(f"it cannot be read as sound ({error}); remove it") from None
        if len(samples) < rate // 10:
            raise ValueError("it is shorter than a tenth of a second; remove it")
        return soxr.resample(samples, rate, self.processor.sampling_rate)

    def process(self, decoded: list[Any]) -> Any:
        rate = self.processor.sampling_rate
        return self.processor(decoded, sampling_rate=rate, return_tensors="pt")


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while part := file.read(1 << 20):
            digest.update(part)
    return digest.digest()
