"""Importing this takes packed and shrunk models through `save_pretrained` and `from_pretrained`."""

from . import loading, saving

loading.install()
saving.install()
