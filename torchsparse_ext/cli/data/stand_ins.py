"""Makes up inputs, to measure a model on when the user has given none."""

from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .text import max_positions

_PROMPT_TOKENS = 4


def sentences() -> list[str]:
    return files(__package__).joinpath("sentences.txt").read_text("utf-8").splitlines()


def random_tokens(model: Any, rows: int, tokens: int) -> Tensor:
    vocabulary = model.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary // 8, vocabulary, (rows, tokens), generator=generator)


@torch.no_grad()
def own_samples(model: Any, tokenizer: Any, rows: int, tokens: int) -> Tensor:
    """Return token ids that a causal language model writes, from the first words of sentences."""
    prompts = random_tokens(model, rows, _PROMPT_TOKENS)
    if tokenizer is not None:
        encoded = tokenizer((sentences() * rows)[:rows])["input_ids"]
        shortest = min(_PROMPT_TOKENS, *map(len, encoded))
        prompts = torch.tensor([ids[:shortest] for ids in encoded]) if shortest else prompts
    prompts = prompts.to(model.device)
    count = max(1, min(tokens, max_positions(model) or tokens) - prompts.shape[1])
    options = {"do_sample": True, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "num_beams": 1}
    with torch.random.fork_rng([] if model.device.type == "cpu" else None):
        torch.manual_seed(0)
        return model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            min_new_tokens=count,
            max_new_tokens=count,
            **options,
        ).cpu()


def pictures(count: int, side: int = 256) -> list[Any]:
    """Return pictures of overlapping discs, whose edges and scales are like a photograph's."""
    from PIL import Image, ImageDraw, ImageFilter

    generator, made = np.random.default_rng(0), []
    for _ in range(count):
        palette = generator.integers(0, 256, (4, 3))
        image = Image.new("RGB", (side, side), tuple(palette[0].tolist()))
        canvas = ImageDraw.Draw(image)
        for radius in sorted(side / 64 / generator.uniform(0.002, 1, 300) ** 0.5, reverse=True):
            x, y = generator.uniform(0, side, 2)
            colour = (generator.choice(palette) + generator.normal(0, 24, 3)).clip(0, 255)
            box = (x - radius, y - radius, x + radius, y + radius)
            canvas.ellipse(box, tuple(colour.astype(int).tolist()))
        made.append(image.filter(ImageFilter.GaussianBlur(0.7)))
    return made


def sounds(count: int, rate: int, seconds: int = 3) -> list[Any]:
    """Return gliding, pulsing tones with overtones, which are a little like vowels."""
    generator, made = np.random.default_rng(0), []
    time = np.arange(seconds * rate) / rate
    for _ in range(count):
        pitch = generator.uniform(90, 250) * (1 + 0.2 * np.sin(generator.uniform(2, 6) * time))
        phase = 2 * np.pi * pitch.cumsum() / rate
        voice = sum(generator.uniform() / n * np.sin(n * phase) for n in range(1, 20))
        loudness = np.sin(generator.uniform(6, 14) * time) ** 2
        made.append((0.2 * loudness * voice + generator.normal(0, 0.005, len(time))).astype("f"))
    return made
