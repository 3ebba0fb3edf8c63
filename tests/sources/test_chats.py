"""Conversations and preferences: their forms, their templates, and their mistakes."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from evenstep import UserError
from evenstep.sources import preferences, tokens
from evenstep.sources.text import token_cache
from evenstep.sources.text.chat import Chat
from evenstep.sources.text.conversations import Conversation
from support.chats import TEMPLATES, chat_tokenizer, turns, write_rows
from support.files import put

datasets = pytest.importorskip("datasets")
pytest.importorskip("transformers")

TALK = turns("Hi\n\nthere", "Héllo", "Héllo", "Bye")


def texts(rows, column="auto", **options):
    """Each conversation as `show` marks it."""
    root = rows if isinstance(rows, str) else write_rows("chats.jsonl", rows)
    made = tokens(str(Path("tok").absolute()), 256, root=root, messages_column=column, **options)
    return [text for record in range(len(made)) for text in made.text_of(record).values()]


def chatml(*pairs):
    return "".join(
        f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n«{answer}<|im_end|>»\n"
        for asked, answer in pairs
    )


def test_every_published_form_gives_the_same_conversation(monkeypatch):
    monkeypatch.setattr(token_cache, "PIECE", 2)
    chat_tokenizer("tok")
    asked = [{"type": "text", "text": "Say"}, {"type": "text", "text": "\n\nhi"}]
    rows = [
        {"messages": turns("Say\n\nhi", "Hi")},
        {"messages": turns(asked, "Hi")},
        {
            "Conversations": [
                {"from": "human", "value": "Say\n\nhi"},
                {"from": "gpt", "value": "Hi"},
            ]
        },
        {"instruction": "Say", "input": "hi", "output": "Hi"},
        {"instruction": "Say\n\nhi", "input": "", "output": "Hi"},
        {"prompt": "Say\n\nhi", "completion": "Hi"},
        {"prompt": turns("Say\n\nhi"), "completion": turns("", "Hi")[1:]},
    ]
    expected = [chatml(("Say\n\nhi", "Hi"))]
    assert texts(rows) == expected * len(rows)
    assert texts(str(put("list.json", json.dumps(rows[3:5], indent=2)))) == expected * 2
    assert (
        texts([{"a": "Say", "b": "hi", "c": "Hi"}], prompt_column=["a", "b"], text_column="c")
        == expected
    )
    table = datasets.Dataset.from_list([{"talk": turns("Say\n\nhi", "Hi")}])
    table.to_parquet("chats.parquet")
    table.map(lambda row: {"talk": json.dumps(row["talk"])}).to_csv("chats.csv")
    assert texts("chats.parquet", "talk") == texts("chats.csv", "talk") == expected


def test_a_system_column_a_history_and_a_weight_are_followed():
    chat_tokenizer("tok")
    first, second = texts(
        [
            {"system": "Be brief", "history": [["a", "b"]], "instruction": "c", "output": "d"},
            {
                "messages": [
                    *turns("a"),
                    {"role": "assistant", "content": "b", "weight": 0},
                    *turns("c", "d"),
                ]
            },
        ]
    )
    assert first == "<|im_start|>system\nBe brief<|im_end|>\n" + chatml("ab", "cd")
    assert second == re.sub("[«»]", "", chatml("ab")) + chatml("cd")


def test_several_prompt_columns_go_before_a_plain_text():
    root = write_rows(
        "rows.jsonl", [{"a": "x", "b": "y", "text": "1"}, {"a": "z", "b": "", "text": "2"}]
    )
    rows = tokens("bytes", 16, root=root, prompt_column=["a", "b"], packing="documents")
    assert list(rows.text_of(0).values()) == ["x\n\ny«1»", "z«2»"]


def test_an_answer_may_quote_the_end_token():
    chat_tokenizer("tok")
    assert texts([{"messages": turns("a", "b<|im_end|>c", "d", "e")}]) == [
        chatml(("a", "b<|im_end|>c"), "de")
    ]


def test_a_template_that_drops_earlier_reasoning_or_writes_the_date_has_its_turns_found():
    rewrites = "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    chat_tokenizer(
        "tok",
        "{{ strftime_now('%d %b %Y') }}"
        + TEMPLATES["chatml"][0].replace("{{ m.content }}", rewrites),
    )
    found = texts([{"messages": turns("a", "hm</think>b", "c", "hm</think>d")}])
    assert found == ["26 Jul 2024" + chatml("ab", ("c", "hm</think>d"))]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": turns("a")}, "has no assistant turn"),
        ({"messages": turns("a", " ")}, "has no assistant turn"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "message 1 has the unknown role 'bot'"),
        ({"messages": ["a"]}, "message 1 is a, which has no role"),
        ({"messages": turns("a", None)}, "message 2 has None as its content"),
        ({"messages": turns([{"type": "image"}], "b")}, "which is not text"),
        ({"messages": "a"}, "which is no list"),
        ({"talk": []}, "has no conversation. Its columns are talk"),
        ({"messages": turns("a", "b" * 300)}, "Set dataset.context=322"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(row, said):
    chat_tokenizer("tok")
    with pytest.raises(UserError, match=rf"(?s)chats\.jsonl, line 2.*{re.escape(said)}"):
        texts([{"messages": TALK}, row])


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (None, "has no chat template"),
        ("{% for m in messages %}<|head|>{{ m.content }}{% endfor %}", "cannot be found"),
        ("{{ messages[-1].content }}</s>", "leaves out message 1"),
        (
            "{{ raise_exception('No such role') }}",
            "line 1: the chat template .* says: No such role",
        ),
    ],
)
def test_a_template_whose_turns_cannot_be_found_is_refused(template, said):
    chat_tokenizer("tok", template)
    with pytest.raises(UserError, match=said):
        texts([{"messages": TALK}])


def test_another_template_gets_another_cache(monkeypatch):
    chat_tokenizer("tok")
    root = str(Path(write_rows("chats.jsonl", [{"messages": turns("a", "b")}])).absolute())
    assert texts(root) == [chatml("ab")]
    Path("elsewhere").mkdir(), monkeypatch.chdir("elsewhere")
    chat_tokenizer("tok", TEMPLATES["mistral"][0])
    assert texts(root) == ["<s>[INST]a[/INST]«b</s>»"]


@pytest.mark.parametrize(
    ("family", "end"),
    {
        "llama3_1": "<|eot_id|>",
        "qwen2_5": "<|im_end|>",
        "qwen3": "<|im_end|>",
        "gemma3": "<end_of_turn>",
        "phi3": "<|end|>",
        "deepseekv3": "<\uff5cend▁of▁sentence\uff5c>",
    }.items(),
)
def test_the_published_templates_that_trl_carries_have_their_turns_found(family, end):
    if (trl := find_spec("trl")) is None:
        pytest.skip("trl is not installed")
    if not (path := Path(trl.origin).parent / f"chat_templates/{family}.jinja").exists():
        pytest.skip("this trl lacks the template")
    tokenizer = chat_tokenizer("tok", path.read_text())
    tokenizer.add_tokens([end], special_tokens=True)
    messages = [{"role": "system", "content": "Be brief"}, *TALK]
    marked = Chat(tokenizer, family).tokenize(Conversation(messages), "here")
    assert marked.tokens == tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
    thought = "<think>\n\n</think>\n\n" * (family == "qwen3")
    found = [tokenizer.decode(marked.tokens[start:stop]) for start, stop in marked.turns]
    assert found == [f"Héllo{end}", f"{thought}Bye{end}"]


def test_a_tool_call_bears_a_loss_and_the_tools_answer_does_not():
    calls = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
    chat_tokenizer(
        "tok", "{{ tools | tojson }}" + TEMPLATES["chatml"][0].replace("{{ m.content }}", calls)
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": '{"x": 1}'}}]}
    messages = [*turns("a"), call, {"role": "tool", "content": "2"}, turns("", "b")[1]]
    (text,) = texts([{"messages": messages, "tools": [{"default": None}]}])
    assert text.startswith('[{"default": null}]')
    assert re.findall("«(.*?)<", text) == ['{"arguments": {"x": 1}}', "b"]


def test_preferences_are_read_as_texts_and_in_each_form_of_messages():
    chat_tokenizer("tok")

    def sides(row, **options):
        pairs = preferences(
            str(Path("tok").absolute()), root=write_rows("pairs.jsonl", [row]), **options
        )
        return list(pairs.text_of(0).values())

    plain = {"prompt": "a", "chosen": "bc", "rejected": "bd"}
    assert sides(plain) == ["a«bc</s>»", "a«bd</s>»"]
    assert sides({"chosen": "abc", "rejected": "abd"}, prompt_column=None) == [
        "ab«c</s>»",
        "ab«d</s>»",
    ]
    expected = [chatml(("a", "bc")), chatml(("a", "bd"))]
    whole = {"chosen": turns("a", "bc"), "rejected": turns("a", "bd")}
    apart = {"prompt": turns("a"), **{side: talk[1:] for side, talk in whole.items()}}
    assert sides(plain, as_chat=True) == sides(whole) == sides(apart) == expected
    assert sides(whole | {"prompt": "a"}) == sides(whole | {"prompt": turns("a")}) == expected
    later = sides({side: turns("x", "y") + talk for side, talk in whole.items()})
    assert later == [re.sub("[«»]", "", chatml("xy")) + text for text in expected]
    for row, said in [
        (plain | {"rejected": ""}, "line 1 has no answer in `rejected`"),
        ({"chosen": "a", "rejected": "b"}, "line 1 has no column `prompt`"),
        (plain | {"chosen": "b" * 2000}, "line 1. Set dataset.context=2002"),
    ]:
        with pytest.raises(UserError, match=said):
            sides(row)
