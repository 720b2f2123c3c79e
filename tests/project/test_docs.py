"""Runs the fenced blocks of README.md and docs/*.md, on tiny models and with no download.

What runs
  python   The whole block.
  sh       Each `torchsparse-ext` command, which must succeed. Other commands are left alone.
  yaml     It is read as a recipe.

What a block finds
  It runs alone, in a new folder. A name that it uses but does not define comes from `NAMES` below:
  `torch`, `tsx`, a small BERT as `model`, its `batches`, and so on. A path that it mentions comes
  from `FILES`. So do the Hub models of tests/hub.py, as local folders of the same name.
  `torch.compile` only traces, and `--minutes` takes two steps.

To give it more, put HTML comments, which readers do not see, right above it:

  <!-- continues -->                       In the folder and with the names of the block before.
  <!-- given: model = models.llama() -->   Python that runs first, with the same names at hand. It
                                           may span lines, and `needs(condition, why)` skips.

`pytest tests/project/test_docs.py -k migration` runs one page.
"""

import builtins
import copy
import importlib
import json
import pkgutil
import re
import shlex
import shutil
import textwrap
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import torchsparse_ext as tsx
from tests import hub, models
from torchsparse_ext.rules.recipe import read_recipe

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def bert():
    return models.bert(num_hidden_layers=6, num_attention_heads=4, max_position_embeddings=128)


def labelled(ids):
    return {"input_ids": ids, "labels": ids}


def needs(condition, why):
    if not condition:
        pytest.skip(f"needs {why}")


def training_arguments(_):
    from transformers import TrainingArguments

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return TrainingArguments("out", max_steps=5, use_cpu=True, **quiet)


# Each is made when a block first asks for it, from the names that the block has by then.
NAMES = {
    "copy": lambda _: copy,
    "torch": lambda _: torch,
    "nn": lambda _: torch.nn,
    "tsx": lambda _: tsx,
    "models": lambda _: models,
    "hub": lambda _: hub,
    "needs": lambda _: needs,
    "MyModel": lambda _: bert,
    "model": lambda _: bert(),
    "teacher": lambda _: bert(),
    "tokenizer": lambda _: hub.tokenizer(),
    "rules": lambda _: [tsx.Prune(models.LAYERS, 0.8), tsx.Quantize(models.LAYERS, 4)],
    "compressor": lambda names: tsx.compress(names["model"], names["rules"]),
    "optimizer": lambda names: torch.optim.AdamW(names["model"].parameters()),
    "input_ids": lambda _: models.tokens(),
    "batch": lambda _: labelled(models.tokens()),
    "batches": lambda _: [labelled(models.tokens(seed)) for seed in range(5)],
    "dataset": lambda _: [labelled(ids) for ids in models.tokens(batch=16)],
    "args": training_arguments,
}

DEEPSPEED_CONFIG = {
    "compression_training": {
        "sparse_pruning": {
            "shared_parameters": {"enabled": True, "schedule_offset": 2},
            "different_groups": {"all": {"params": {"dense_ratio": 0.2}, "modules": ["encoder"]}},
        }
    }
}

FILES = {
    "calibration.txt": lambda path: path.write_text(hub.TEXT),
    "unseen.txt": lambda path: path.write_text(hub.prose(9)),
    "sentences.txt": lambda path: path.write_text(hub.prose(20)),
    "sentences.csv": lambda path: path.write_text(f"sentence\n{hub.prose(20)}"),
    "ds_config.json": lambda path: path.write_text(json.dumps(DEEPSPEED_CONFIG)),
    "recipes/": lambda path: shutil.copytree(ROOT / "recipes", path),
    "examples/": lambda path: shutil.copytree(ROOT / "examples", path),
    **{name: lambda path, b=build: hub.publish(b(), path) for name, build in hub.MODELS.items()},
}


class Names(dict):
    def __missing__(self, name):
        if name not in NAMES or hasattr(builtins, name):
            raise KeyError(name)
        return self.setdefault(name, NAMES[name](self))


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    language: str
    code: str
    comments: list

    @property
    def commands(self):
        lines = self.code.replace("\\\n", " ").splitlines()
        commands = [line for line in lines if line.startswith("torchsparse-ext ")]
        return [shlex.split(command, comments=True)[1:] for command in commands]


_COMMENT = r"<!--((?:(?!-->).)*)-->"
_BLOCK = rf"(?P<above>(?:{_COMMENT}\s*)*)^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```$"


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    for found in re.finditer(_BLOCK, text, re.S | re.M):
        line = text.count("\n", 0, found.start("code"))
        comments = [comment.strip() for comment in re.findall(_COMMENT, found["above"], re.S)]
        language = {"py": "python", "bash": "sh", "shell": "sh", "yml": "yaml"}.get(
            found["language"], found["language"]
        )
        yield Block(page, line, language, textwrap.dedent(found["code"]), comments)


def stories_of(page):
    """Each block that runs, with those that continue it."""
    stories = []
    for block in blocks_of(page):
        if block.language in ("python", "yaml") or (block.language == "sh" and block.commands):
            if "continues" not in block.comments:
                stories.append([])
            stories[-1].append(block)
    return stories


def run(block, names):
    given = [c.removeprefix("given:") for c in block.comments if c.startswith("given:")]
    for path, make in FILES.items():
        if any(path in code for code in (*given, block.code)) and not Path(path).exists():
            make(Path(path))
    for code in given:
        exec(textwrap.dedent(code), names)
    if block.language == "python":  # padded, so that a traceback points into the page
        exec(compile("\n" * block.line + block.code, block.page, "exec"), names)
    elif block.language == "yaml":
        Path("recipe.yaml").write_text(block.code, encoding="utf-8")
        assert read_recipe("recipe.yaml")
    else:
        from torchsparse_ext.cli import main

        for command in block.commands:
            assert main(command) == 0


@pytest.fixture(autouse=True)
def offline_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr("torchsparse_ext.recommendation.distilling.timed", lambda *_: range(2))
    monkeypatch.setattr("torchsparse_ext.comparison.timing._MAX_ROUNDS", 1)


@pytest.mark.parametrize(
    "story",
    [story for page in PAGES for story in stories_of(page)],
    ids=lambda story: f"{story[0].page.name}:{story[0].line}",
)
def test_the_snippet_runs(story):
    names = Names(__name__="__main__")
    for block in story:
        run(block, names)


def test_the_trainer_example_reaches_its_sparsity():
    blocks = blocks_of(ROOT / "docs" / "integrations.md")
    run(next(block for block in blocks if "trainer.train()" in block.code), names := Names())
    packed = [layer for layer in tsx.report(names["model"]).layers if layer.state == "packed"]
    assert len(packed) == 36 and {round(layer.sparsity, 2) for layer in packed} == {0.9}


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def code_words_of(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose_of(page)))))


def test_every_public_name_is_in_the_api_page_or_the_page_that_it_points_to():
    api = ROOT / "docs" / "api.md"
    assert {*tsx.__all__, *tsx.ops.__all__} <= code_words_of(api)
    pages = dict(re.findall(r"^\| \[`([\w.]+)`\]\(([\w.]+)#", prose_of(api), re.M))
    assert pages.keys() == {"plots"} | {
        f"{package}.{module.name}"
        for package in ("integrations", "compat")
        for module in pkgutil.iter_modules([str(ROOT / "torchsparse_ext" / package)])
        if not module.name.startswith("_")
    }
    for module, page in pages.items():
        names = importlib.import_module(f"torchsparse_ext.{module}").__all__
        assert set(names) <= code_words_of(api.with_name(page)), module


def test_blocks_are_found_with_their_comments(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "<!-- a table -->\nText\n<!-- given:\n  x = 1\n  y = x + 1\n-->\n```python\nz = y\n```\n\n"
        "```sh\nmake test\n```\n\n- Item\n\n  <!-- continues -->\n  <!-- given: z += 1 -->\n"
        "  ```python\n  found = z, len(batches)\n  ```\n\n"
        "```sh\ntorchsparse-ext inspect \\\n  'a b'  # why\n```\n"
    )
    first, second = stories_of(page)
    names = Names()
    for block in first:
        run(block, names)
    assert names["found"] == (3, 5) and [block.line for block in first] == [7, 19]
    assert second[0].commands == [["inspect", "a b"]]
