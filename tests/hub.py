"""Tiny random stand-ins for the models that the docs name, saved as the Hub has them."""

import random

from tests import models

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SPECIAL = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps.\n" * 40


def tokenizer():
    """One token a letter, in a vocabulary that fits the models of `tests.models`."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = [*SPECIAL.values(), *"abcdefghijklmnopqrstuvwxyz0123456789 \n.,:;!?'\"-()éü+=*/&%"]
    assert len(letters) == models.VOCAB
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    core.normalizer, core.decoder = tokenizers.normalizers.Lowercase(), tokenizers.decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **SPECIAL)


def prose(lines=120, seed=0):
    """Lines of random words, no two of them alike."""
    generator, words = random.Random(seed), sorted(set(TEXT.lower().split()))
    return "".join(f"{' '.join(generator.choices(words, k=5))} {n}\n" for n in range(lines))


def image_processor(side=8):
    from transformers import ViTImageProcessorPil

    return ViTImageProcessorPil(size={"height": side, "width": side})


def smollm():
    return models.llama(tie_word_embeddings=True, max_position_embeddings=512)


def distilgpt2():
    return models.gpt2(n_positions=512)


def distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    sizes = {"dim": 32, "hidden_dim": 64, "n_layers": 6, "n_heads": 4}
    return DistilBertForSequenceClassification(DistilBertConfig(vocab_size=models.VOCAB, **sizes))


def minilm():
    from transformers import BertModel

    return BertModel(models.bert(max_position_embeddings=256).config)


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": smollm,
    "distilbert/distilgpt2": distilgpt2,
    "sentence-transformers/all-MiniLM-L6-v2": minilm,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": distilbert,
}


def publish(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
