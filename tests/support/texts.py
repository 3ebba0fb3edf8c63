"""A tokenizer that is made on the spot."""

from pathlib import Path


def word_tokenizer(folder, words):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<end>", "<unknown>", *words])}
    made = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=made, eos_token="<end>").save_pretrained(folder)
    return str(Path(folder).absolute())
