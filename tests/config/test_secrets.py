"""Secrets stay where the user put them."""

import json
import os
from pathlib import Path

import pytest
import yaml

from evenstep.secret_values import names_a_secret, secrets_in
from support.runs import contents, read_json, summary
from toys.own import Blobs, node, own

RUN = "hydra.run.dir=run"


class Private(Blobs):
    """Careless with what it gets, as third-party code is."""

    def __init__(self, size, token=None, database=None):
        super().__init__(size)
        self.database = database
        Path("seen").write_text(json.dumps([token, database]))
        print("connecting with", token, database)
        self.plan_notes = [f"It is read from {database}."]

    def __getitem__(self, record):
        if os.environ.get("TOY_FAIL") and record == 30:
            raise ConnectionError(f"no answer from {self.database}")
        return super().__getitem__(record)


def private(**keys):
    return own(train=node(Private, size=32, **keys))


def seen():
    return tuple(read_json("seen"))


def files_with(text):
    return [path for path, content in contents("run").items() if text.encode() in content]


@pytest.mark.parametrize(
    "name", ["token", "hf_token", "HF_TOKEN", "apiKey", "db_password", "secret"]
)
def test_names_of_secrets(name):
    assert names_a_secret(name)


@pytest.mark.parametrize("name", ["tokenizer", "eos_token", "tokens", "pad_token_id", "key"])
def test_names_of_other_things(name):
    assert not names_a_secret(name)


def test_a_variable_reaches_the_code_and_no_file_and_may_change(cli, interrupted, monkeypatch):
    keys = {"token": "${oc.env:MINE}", "database": "sql://me:${oc.env:PW}@${oc.env:HOST}/a"}
    train = ("train", *private(**keys), "logger=wandb", RUN)
    for name, value in {"MINE": "madeUp1", "PW": "madeUp2", "HOST": "db.invalid"}.items():
        monkeypatch.setenv(name, value)
    assert "madeUp" not in interrupted(3, *train).out
    assert seen() == ("madeUp1", "sql://me:madeUp2@db.invalid/a")
    monkeypatch.setenv("MINE", "madeUp3"), monkeypatch.setenv("HOST", "other.invalid")
    cli("resume", "run")
    assert seen() == ("madeUp3", "sql://me:madeUp2@db.invalid/a")
    assert not files_with("madeUp") and files_with("${oc.env:MINE}")


def test_a_url_with_a_password_in_any_variable_stays_out_of_an_error_too(cli, monkeypatch):
    monkeypatch.setenv("WHERE", "sql://me:madeUp@db.invalid/a"), monkeypatch.setenv("TOY_FAIL", "1")
    printed = cli("train", *private(database="${oc.env:WHERE}"), RUN, status=1)
    assert "sql://me:***@db.invalid" in summary("run")["error"]
    assert not files_with("madeUp") and "madeUp" not in printed.err


@pytest.mark.parametrize("address", ["sql://me:made/Up+@db/a", "host=db password=made/Up+ user=me"])
def test_no_command_prints_the_password_of_an_address(cli, monkeypatch, address):
    monkeypatch.setenv("WHERE", address)
    cli("train", *private(database="${oc.env:WHERE}"), RUN)
    for command in (["plan"], ["eval"], ["check"], ["export", "--out=out"]):
        printed = "".join(cli(command[0], "run", *command[1:]))
        assert address.replace("made/Up+", "***") in printed and "made/Up" not in printed
    assert not files_with("made/Up")
    assert not secrets_in("url", "https://host:8080/models/bert@main")


def test_a_missing_variable_is_named_and_a_null_default_holds(cli, refused):
    assert "needs the variable MY_TOKEN" in refused("plan", *private(token="${oc.env:MY_TOKEN}"))
    cli("plan", *private(token="${oc.env:MY_TOKEN,null}", database="<eos>"))
    assert seen() == (None, "<eos>")


@pytest.mark.parametrize("flags", [[RUN], ["-m", "seed=0,1", "hydra.sweep.dir=run"]])
@pytest.mark.parametrize(
    "typed",
    ["token=madeUp", "database='sql://me:madeUp@db'", "database='https://a/b?api_key=madeUp'"],
)
def test_a_secret_that_is_spelt_out_is_refused_and_written_nowhere(refused, typed, flags):
    message = refused("train", *private(), f"+dataset.train.{typed}", *flags)
    assert "${oc.env:" in message and "madeUp" not in message and not Path("run").exists()


def test_a_resolver_gets_no_placeholder_by_stealth(refused, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "madeUp")
    keys = private(database="${upper:${oc.env:MY_TOKEN}}")
    assert "computes with" in refused("plan", *keys, "+resolvers.upper=builtins.str.upper")


def test_a_run_that_saved_a_secret_goes_on_and_its_page_hides_it(
    cli, interrupted, refused, monkeypatch
):
    monkeypatch.setenv("MY_TOKEN", "madeUp")
    train = ("train", *private(token="${oc.env:MY_TOKEN}"), RUN)
    interrupted(2, *train)
    config = yaml.safe_load((path := Path("run/config.yaml")).read_text())
    config["dataset"]["train"]["token"] = "madeUp"  # as an earlier release saved it
    path.write_text(json.dumps(config))
    interrupted(2, "resume", "run")
    assert files_with("madeUp") == [path]
    assert "holds a secret" in refused("fork", "run")
    cli(*train)
    assert not files_with("madeUp")
