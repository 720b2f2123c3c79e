"""Pretrained Transformers encoders, with real text and photographs as their inputs."""

from dataclasses import dataclass
from functools import cache

import torch
from transformers import AutoModel, AutoTokenizer, ResNetConfig

from .harness import plural
from .models import DISTILBERT

BLOCKS = r"(^|\.)layers?\.\d+\."

TEXT = """
The film opens on a harbour at dawn, and for ten minutes nobody says a word. It is a brave start,
and the rest never quite lives up to it. A retired ferry pilot learns that his daughter has sold the
family house, so he sets off along the coast to talk the buyer out of it. The people he meets are
drawn with real affection, above all a nurse who mends radios on her days off. But the script keeps
explaining what the actors have already shown, and the music tells us how to feel about every wave.
By the last half hour I was looking at my watch. Still, the final scene is lovely: two old friends
share a pot of tea in an empty station, while the snow covers the tracks outside. See it for that.
"""
CALIBRATION_TEXT = """
Our town library reopened on Monday after two years of repairs, and the queue went round the block.
The roof no longer leaks, the reading room is warm, and children have a whole floor to themselves.
Not everyone is pleased. The work cost twice what the council promised, and a third of the books are
still in boxes. "What use is a beautiful building with empty shelves?" asked one angry teacher.
I had a dull, expensive lunch in the new cafe, and then a wonderful afternoon among the maps. One of
them, printed in 1847, shows a river where the motorway now runs. Engineers say that the water is
still there, nine metres down, which may explain why the road has cracked every winter since it was
built. The library is open until eight on weekdays, and anyone who lives nearby can join for free.
"""


@dataclass(frozen=True)
class Encoder:
    title: str
    name: str
    is_transformer = True

    def load(self, **options):
        """Return the model with no head and no pooler: it computes `last_hidden_state` alone."""
        model = AutoModel.from_pretrained(self.name, dtype=torch.float32, **options)
        if hasattr(model, "pooler"):
            model.pooler = None
        return model


class TextEncoder(Encoder):
    """A shape is `(sentences, tokens)`. No sentence is padded, so every token must be computed."""

    shapes = ((1, 16), (4, 48), (1, 128), (8, 128))
    dynamic_axes = (0, 1)

    def describe(self, shape):
        return f"{shape[0]} x {shape[1]} tokens"

    def inputs(self, shape):
        return self._windows(TEXT, *shape)

    def calibration_batches(self):
        """Return a few batches. The first is padded, so that tracing it records the masking."""
        batches = [self._windows(CALIBRATION_TEXT, 2, length) for length in (24, 16, 48, 128)]
        batches[0]["attention_mask"][1, -5:] = 0
        return batches

    def _windows(self, text, count, length):
        tokenizer = _tokenizer(self.name)
        words = tokenizer(text, add_special_tokens=False)["input_ids"]
        starts = torch.linspace(0, len(words) - length, count).int().tolist()
        first, last = tokenizer.cls_token_id, tokenizer.sep_token_id
        ids = torch.tensor([[first, *words[at : at + length - 2], last] for at in starts])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class ImageEncoder(Encoder):
    """A shape is `(images,)`. Images are crops of scikit-learn's two sample photographs."""

    shapes = ((1,), (4,))
    dynamic_axes = (0,)
    side = 224

    def describe(self, shape):
        return plural(shape[0], "image")

    def inputs(self, shape):
        return {"pixel_values": self._crops([(100, 200), (200, 400)])[: shape[0]]}

    def calibration_batches(self):
        return [{"pixel_values": crop} for crop in self._crops([(0, 100), (200, 250)]).split(1)]

    def _crops(self, corners):
        from sklearn.datasets import load_sample_images

        photographs = [torch.tensor(p).permute(2, 0, 1) for p in load_sample_images().images]
        crops = [
            photograph[:, top : top + self.side, left : left + self.side]
            for top, left in corners
            for photograph in photographs
        ]
        return torch.stack(crops) / 127.5 - 1


class ResNet(ImageEncoder):
    is_transformer = False

    def load(self, **options):
        return AutoModel.from_pretrained(self.name, dtype=torch.float32, **options)


class RandomResNet18(ResNet):
    def load(self):
        torch.manual_seed(0)
        sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
        return AutoModel.from_config(ResNetConfig(layer_type="basic", **sizes)).eval()


@cache
def _tokenizer(name):
    return AutoTokenizer.from_pretrained(name)


ENCODERS = {
    "distilbert": TextEncoder("DistilBERT", DISTILBERT),
    "minilm": TextEncoder("MiniLM", "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": ImageEncoder("ViT", "google/vit-base-patch16-224"),
}
RESNETS = {
    "resnet18": RandomResNet18("ResNet-18", "random/resnet-18"),
    "resnet50": ResNet("ResNet-50", "microsoft/resnet-50"),
}
