"""What each kind of model is given, from text, pictures and sound."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from tests import hub, models
from tests.cli.helpers import data_for, inputs_for

soundfile = pytest.importorskip("soundfile", reason="needs the extra 'cli'")
Image = pytest.importorskip("PIL.Image", reason="needs the extra 'cli'")

pytestmark = pytest.mark.usefixtures("folder")


def texts_in(batches):
    """Return each row as text, without padding."""
    rows = (row for batch in batches for row in batch["input_ids"])
    return [hub.tokenizer().decode(row).replace("<pad>", "") for row in rows]


def write_jsonl(records):
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "a.jsonl"


def test_a_language_model_gets_full_passages_of_running_text():
    data = data_for("in", samples=5, length=40)
    seen, unseen = texts_in(data.calibration), texts_in(data.held_out)
    assert len(seen) == 5 and unseen and not {*seen} & {*unseen}
    assert all(len(text) == 40 and text in hub.prose(20) for text in seen)


def test_text_with_no_spaces_and_many_tokens_to_a_letter_is_not_under_used():
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import BPE

    core = Tokenizer(BPE({c: n for n, c in enumerate(pre_tokenizers.ByteLevel.alphabet())}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained("bytes")
    models.llama(vocab_size=256).save_pretrained("bytes")
    Path("text").write_text("".join(map(chr, range(0x4E00, 0x4E00 + 240))), "utf-8")  # 720 tokens
    data = data_for("bytes", samples=8, length=60)
    assert [batch["input_ids"].shape for batch in data.calibration] == [(1, 60)] * 8


def test_a_chat_goes_through_the_models_template():
    chat = [{"role": "user", "content": "héllo"}, {"role": "assistant", "content": "yes?"}]
    data = data_for("in", write_jsonl([{"messages": chat}]), length=99)
    assert texts_in(data.calibration) == ["<s>user\nhéllo</s>\n<s>assistant\nyes?</s>"]


def test_a_chat_that_the_template_refuses_is_used_as_text_with_a_warning():
    Path("in/chat_template.jinja").write_text("{{ raise_exception('roles must alternate') }}")
    with pytest.warns(UserWarning, match="refuses some chats .*roles must alternate"):
        data = data_for("in", write_jsonl([[{"role": "user", "content": "a \ud83d b"}]]))
    assert texts_in(data.calibration) == ["a ? b"]


@pytest.mark.parametrize(("samples", "passages"), [(None, 32), (5, 5)])
def test_an_encoder_gets_an_example_a_row_and_more_of_them_if_they_are_short(samples, passages):
    hub.publish(hub.distilbert(), "encoder")
    Path("text").write_text(hub.prose(400))
    data = data_for("encoder", samples=samples, length=128)
    seen = texts_in(data.calibration)
    assert {*seen} < {*hub.prose(400).splitlines()}
    assert 0 <= len("".join(seen)) - passages * 128 < 40
    assert all(batch.keys() == {"input_ids", "attention_mask"} for batch in data.calibration)


def test_a_pair_is_one_row_for_a_classifier_and_two_for_an_embedder():
    path = write_jsonl([{"query": "who?", "passage": "me."}])
    for build, expected in ((hub.distilbert, ["who?me."]), (hub.minilm, ["me.", "who?"])):
        hub.publish(build(), "encoder")
        assert sorted(texts_in(data_for("encoder", path).calibration)) == expected


def test_training_goes_on_for_ever_and_never_meets_a_held_out_example():
    hub.publish(hub.minilm(), "encoder")
    data = data_for("encoder", length=64, thorough=True, trains=True)
    taught, held_out = texts_in(itertools.islice(data.training(), 3)), texts_in(data.held_out)
    assert len(taught) == 3 * (20 - len(held_out)) and not {*taught} & {*held_out}


@pytest.mark.parametrize("trains", [False, True])
def test_a_search_chooses_by_other_examples_than_verify_it(trains):
    hub.publish(hub.minilm(), "encoder")
    Path("text").write_text(hub.prose(60))
    inputs = inputs_for("encoder", 64)
    data = inputs.read(Path("text"), [], 8, thorough=True, trains=trains, searches=True)
    seen = [*data.calibration, *itertools.islice(data.training(), 4)]
    parts = [{*texts_in(batches)} for batches in (seen, data.for_trials, data.held_out)]
    assert all(parts) and sum(map(len, parts)) == len(set().union(*parts))


def test_compare_avoids_the_examples_that_calibration_took_from_the_same_file():
    measured = texts_in(inputs_for("in").read_all(Path("text"), [], 3))
    assert len(measured) == 3 and not {*measured} & {*texts_in(data_for("in").calibration)}


def test_text_that_repeats_is_not_held_out_however_it_is_cut():
    Path("text").write_text(hub.prose(12) * 20)
    assert not data_for("in", samples=8, length=200).held_out
    Path("text").write_text(hub.prose(240))
    assert data_for("in", samples=8, length=200).held_out


def test_a_copy_of_a_picture_is_not_held_out():
    models.vit().save_pretrained("vit")
    hub.image_processor().save_pretrained("vit")
    Path("pictures").mkdir()
    for number in range(12):
        Image.new("L", (8, 8), 60 * (number % 4)).save(f"pictures/{number}.png")
    data = data_for("vit", "pictures", samples=2)
    seen, unseen = (batches[0]["pixel_values"][:, 0, 0, 0].tolist() for batches in data[:2])
    assert sorted([*{*seen}, *unseen]) == sorted({*seen, *unseen}) and len(unseen) > 1


def test_pictures_go_upright_and_in_rgb_through_the_processor(run):
    models.vit().save_pretrained("vit")
    (processor := hub.image_processor()).save_pretrained("vit")
    Path("pictures/cats").mkdir(parents=True)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20), np.uint8))
    (exif := Image.Exif())[0x0112] = 6  # "turn it to the right"
    picture.rotate(90, expand=True).save("pictures/cats/turned.PNG", exif=exif)
    picture.convert("RGBA").save("pictures/clear.png")
    Image.fromarray(np.asarray(picture).astype(np.uint16) * 257).save("pictures/deep.tiff")
    for name in ("labels.csv", "._clear.png"):
        Path("pictures", name).write_text("not a picture")
    (batch,) = data_for("vit", "pictures").calibration
    expected = processor([picture.convert("RGB")] * 3, return_tensors="pt")["pixel_values"]
    assert torch.equal(batch["pixel_values"], expected)

    found = run("compress vit --out out --data pictures --samples 2 --dtype bfloat16 --json")
    assert (found["count"], found["measured_on"]) == (1, "held-out examples of pictures")
    Path("pictures/broken.jpg").write_text("not a picture")
    assert "broken.jpg: it cannot be read as an image" in run(
        "compress vit --out o --data pictures", 1
    )


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=models.VOCAB, d_model=16, max_source_positions=50, max_target_positions=8,
        decoder_start_token_id=1, begin_suppress_tokens=None, **sizes, **ids,
    )  # fmt: skip
    transformers.WhisperForConditionalGeneration(config).save_pretrained("whisper")
    (extractor := transformers.WhisperFeatureExtractor(chunk_length=1)).save_pretrained("whisper")
    return extractor


def test_sound_goes_in_mono_and_at_the_models_rate_through_the_processor(run):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    extractor = whisper()
    Path("sounds").mkdir()
    soundfile.write("sounds/a.flac", np.stack([2 * tone(44100), 0 * tone(44100)], 1), 44100)
    (batch,) = data_for("whisper", "sounds").calibration
    expected = extractor(tone(16000), sampling_rate=16000, return_tensors="pt")["input_features"]
    assert (batch["input_features"] - expected).abs().mean() < 0.01
    assert batch["decoder_input_ids"][0, 0] == 1 and batch["decoder_input_ids"].shape[1] > 1

    assert run("compress whisper --out out --json")["measured_on"] == "synthetic sounds"
    Path("sounds/b.wav").write_text("not a sound")
    assert "b.wav: it cannot be read as sound" in run("compress whisper --out o --data sounds", 1)


def test_a_shape_takes_the_sizes_that_it_leaves_out_from_the_model():
    models.vit().save_pretrained("vit")
    assert inputs_for("vit").of_shape((5,))["pixel_values"].shape == (5, 3, 8, 8)
    assert inputs_for("in").of_shape((5,))["input_ids"].shape == (5, 128)
    assert inputs_for("in").of_shape((4, 48))["input_ids"].shape == (4, 48)
