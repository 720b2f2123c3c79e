"""The README's code and the examples, run as a user would run them."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import hub

ROOT = Path(__file__).parents[2]


def test_the_readme_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "README.md").read_text().partition("## In your own loop")[2]
    code, names = re.search(r"```python\n(.*?)```", section, re.S)[1], {}
    exec(code, names)
    report = names["tsx"].report(names["model"])
    assert [(layer.state, layer.bits) for layer in report.layers] == [("packed", 4)] * 2
    assert report.sparsity == pytest.approx(0.9, abs=1e-4)
    assert (tmp_path / "model.safetensors").stat().st_size < report.dense_nbytes / 15


def test_the_digits_demo(capsys):
    pytest.importorskip("sklearn")
    main = runpy.run_path(str(ROOT / "examples" / "digits.py"))["main"]
    main.__globals__.update(STEPS=150, WIDTH=128)
    main()
    accuracies = re.search(r"Test accuracy\D+([\d.]+)%\D+([\d.]+)%", capsys.readouterr().out)
    assert float(accuracies[1]) > 85 and float(accuracies[2]) > 50


@pytest.fixture
def classifier(tmp_path):
    """The command for a tiny model and a tiny data file, both in `tmp_path`."""
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "in")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"vocab_size": len(words), "num_attention_heads": 2}
    config = BertConfig(initializer_range=0.3, **sizes)
    model = BertForSequenceClassification(config).eval()
    ids, labels = torch.tensor([[2, 5, 7, 3], [2, 6, 3, 0], [2, 6, 7, 3]]), torch.tensor([1, 0, 0])
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(20):
        model(ids, ids != 0, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "data.tsv").write_text("sentence\tlabel\ngood film\t1\nbad\t0\nbad film\t0\n")
    files = ["--train", tmp_path / "data.tsv", "--dev", tmp_path / "data.tsv"]
    script = ROOT / "examples" / "text_classifier.py"
    return list(map(str, [script, tmp_path / "in", *files, "--out", tmp_path / "out"]))


def run_main(command, monkeypatch):
    monkeypatch.setattr(sys, "argv", command)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    runpy.run_path(command[0], run_name="__main__")


def test_an_epoch_splices_half_of_its_sentences_from_runs_of_words():
    sentences = [" ".join(f"{letter}{i}" for i in range(8)) for letter in "abcdefgh"]
    example, seen = runpy.run_path(str(ROOT / "examples" / "text_classifier.py")), []

    def tokenizer(texts, **options):
        seen.extend(texts)
        return {}

    tokenizer.tokenize = str.split
    next(example["epochs_of"](tokenizer, [(sentence, 0) for sentence in sentences]))
    assert len(seen) == 8 and 4 <= sum(text in sentences for text in seen) < 8
    for sentence in (*sentences, "word"):
        assert (fragment := example["fragment_of"](sentence)) and fragment in sentence


def test_the_classifier_is_as_accurate_in_a_new_process(classifier, monkeypatch, capfd):
    with pytest.warns(UserWarning, match="too little data"):
        run_main([*classifier, "--steps", "40", "--learning-rate", "0.003"], monkeypatch)
    printed = capfd.readouterr().out
    scores = [re.search(rf"{name}: +(.*)", printed)[1] for name in ("Dense", "Packed", "Reloaded")]
    assert scores == ["3 of 3 right, 100.00%"] * 3
    assert "Changed:  0 answers" in printed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_classifier_reads_files_as_people_save_them(encoding, tmp_path):
    read_examples = runpy.run_path(str(ROOT / "examples" / "text_classifier.py"))["read_examples"]
    text = '\tSentence \t"Label"\r\n0\tcafé\t1 \r\n\r\n1\t"a ""b"", c"\t0\r\n\t\t\r\n'
    text += '2\tsaw "Jaws"\t1\n3\t"two\nlines,\tone tab"\t0'
    (tmp_path / "data.tsv").write_bytes(text.encode(encoding))
    expected = [("café", 1), ('a "b", c', 0), ('saw "Jaws"', 1), ("two\nlines,\tone tab", 0)]
    assert read_examples(tmp_path / "data.tsv", 2) == expected


@pytest.mark.parametrize("cell", ['"Jaws" bites', '"it opens'])
def test_the_classifier_refuses_a_quote_that_is_ambiguous(cell, tmp_path):
    read_examples = runpy.run_path(str(ROOT / "examples" / "text_classifier.py"))["read_examples"]
    (tmp_path / "data.tsv").write_text(f"label\tsentence\n1\t{cell}\n0\tnext\n")
    with pytest.raises(SystemExit, match=r"data.tsv, line \d: .* begins with a quote"):
        read_examples(tmp_path / "data.tsv", 2)


def test_the_classifier_names_a_bad_row(classifier, tmp_path, monkeypatch):
    (tmp_path / "data.tsv").write_text("sentence\tlabel\ngood\t1\nbad\tnegative\n")
    with pytest.raises(
        SystemExit, match=r"data\.tsv, line 3: needs a sentence and a label.*negative"
    ):
        run_main(classifier, monkeypatch)
    assert not (tmp_path / "out").exists()


def test_lora_on_a_packed_base_learns(tmp_path):
    pytest.importorskip("peft")
    folder = hub.publish(hub.smollm(), tmp_path / "in")
    (tmp_path / "text").write_text(hub.TEXT)
    script = ROOT / "examples" / "lora_on_packed.py"
    options = ["--text", tmp_path / "text", "--out", tmp_path / "out", "--steps", "4"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output([sys.executable, script, folder, *options], env=environment)
    before, after = re.search(rb"Packed: .* loss (\S+) -> (\S+)", printed).groups()
    assert float(after) < float(before)
    assert (tmp_path / "out" / "adapter" / "adapter_config.json").is_file()
