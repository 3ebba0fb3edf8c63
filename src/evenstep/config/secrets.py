"""Resolves a config, except for the environment variables that hold secrets."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf
from omegaconf.resolvers import oc

from evenstep.config.trees import Config, flatten
from evenstep.errors import UserError
from evenstep.refusals import refuse
from evenstep.secret_values import is_secret_variable, secrets_in, written_secrets

_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)[^${}]*\}")


@contextmanager
def keeping_secrets(written: dict[str, str]) -> Iterator[None]:
    """Inside, such a `${oc.env:NAME}` resolves to itself. `written` has each key's own text."""
    by_their_place = {
        name
        for key, text in written.items()
        for secret in secrets_in(key.rpartition(".")[2], _VARIABLE.sub("\\1\0", text))
        for name in _VARIABLE.findall(text)
        if f"{name}\0" in secret
    }

    def env(name: str, *default: Any) -> Any:
        if name not in by_their_place and not is_secret_variable(name):
            return oc.env(name, *default)
        if default in ((None,), ("",)):
            return f"${{oc.env:{name},{'null' if default[0] is None else repr('')}}}"
        if default and name not in os.environ:  # the default is in the config anyway
            return oc.env(name, *default)
        return f"${{oc.env:{name}}}"

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)


def check_secrets(config: Config, written: dict[str, str], saved: Config) -> None:
    """`saved` is the config of the run that goes on, which may be older than this check."""
    known = {secret for _, secret in written_secrets(saved)}
    for key, secret in written_secrets(config):
        if secret not in known:
            is_whole = "://" not in str(flatten(config)[key])
            example = "${oc.env:MY_SECRET}" if is_whole else "scheme://me:${oc.env:MY_SECRET}@host"
            refuse(
                "secrets",
                f"{key} holds a secret, which would be saved with the run and shown on its page.\n"
                f"Export it as a variable, and write that in its place: {example}",
            )
    for key, value in flatten(config).items():
        for name in filter(is_secret_variable, _VARIABLE.findall(written.get(key, ""))):
            if name in os.environ and f"oc.env:{name}" not in str(value):
                raise UserError(
                    f"{key} computes with the secret {name}, which is read only when an object is "
                    "built.\nPass it on as it is, and do that in your code."
                )
