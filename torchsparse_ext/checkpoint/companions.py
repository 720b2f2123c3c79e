"""The names of the files that turn a model's data into its input, and its output into a result."""

# A folder has a tokenizer if it has one of these.
TOKENIZER_FILES = ("tokenizer*.json", "tokenizer*.model", "vocab.*", "*piece*.model")
COMPANIONS = (
    *TOKENIZER_FILES,
    *("special_tokens_map.json", "added_tokens.json", "merges.txt", "bpe.codes", "*.spm"),
    *("normalizer.json", "*processor_config.json", "chat_template.*", "additional_chat_templates"),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[0-9]_Pooling", "[0-9]_Dense", "[0-9]_Normalize"),
)
