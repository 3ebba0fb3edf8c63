"""A chat tokenizer and a tiny model, made on the spot, and templates in several styles."""

import json
from pathlib import Path

import torch

_EACH = "{% for m in messages %}"
_ASKS = "{% endfor %}{% if add_generation_prompt %}"
# By family: the template, and what it puts between an answer and the end of its turn.
TEMPLATES = {
    "chatml": (
        _EACH
        + "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        + _ASKS
        + "<|im_start|>assistant\n{% endif %}",
        "<|im_end|>",
    ),
    "llama3": (
        "<s>"
        + _EACH
        + "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot_id|>"
        + _ASKS
        + "<|head|>assistant<|/head|>\n\n{% endif %}",
        "<|eot_id|>",
    ),
    "gemma": (
        "<s>" + _EACH + "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
        "{{ m.content | trim }}<end_of_turn>\n" + _ASKS + "<start_of_turn>model\n{% endif %}",
        "<end_of_turn>",
    ),
    "mistral": (
        "<s>" + _EACH + "{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}"
        "[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}",
        "</s>",
    ),
    "phi3": (  # a conversation's end is not a prefix of a longer one
        _EACH
        + "<|head|>{{ m.role }}\n{{ m.content }}<|eot_id|>\n"
        + _ASKS
        + "<|head|>assistant\n{% else %}</s>{% endif %}",
        "<|eot_id|>",
    ),
    "plain": (  # with no special token, and no prompt of its own for the assistant
        _EACH + "{{ m.role }}: {{ m.content }} END\n{% endfor %}",
        " END",
    ),
}
SPECIAL = (
    "<s> </s> <|im_start|> <|im_end|> <|head|> <|/head|> <|eot_id|> <start_of_turn> <end_of_turn>"
)
TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def chat_tokenizer(folder, template=TEMPLATES["chatml"][0]):
    """A token for each byte, so that a text's tokens are those of its parts."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.add_special_tokens(SPECIAL.split())
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=made, eos_token="</s>", bos_token="<s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def tiny_model(folder, kind="llama", dtype=torch.float32, **changes):
    import transformers

    torch.manual_seed(0)
    keys = TINY | {"vocab_size": 265, "initializer_range": 0.2, "eos_token_id": 257} | changes
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **keys)
    )
    model.to(dtype).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def turns(*texts):
    return [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]


def write_rows(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
