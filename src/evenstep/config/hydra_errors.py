"""Hydra's and OmegaConf's errors, reworded to name the key and the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from evenstep.config.groups import groups
from evenstep.config.request import Request, key_of
from evenstep.errors import UserError, nearest


@contextmanager
def explained(request: Request) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(_reworded(error, request)) from error
    except yaml.YAMLError as error:
        raise UserError(f"a config file is not valid YAML: {error}") from error
    except RecursionError as error:
        raise UserError("a config file is nested too deeply to be read. Flatten it.") from error
    except UnicodeDecodeError as error:
        raise UserError("a config file is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"a config or the run's folder cannot be opened: {error}") from error


def _reworded(error: Exception, request: Request) -> str:
    text, cause = str(error).strip(), error.__cause__
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).rpartition("/")
        advice = nearest(choice, error.options)
        if Path("conf", f"{error.missing_cfg_file}.yaml").is_file():
            advice = "To use the conf/ in this folder, add --config-dir=conf."
        return f"{group}={choice} is not a choice in that group.\n{advice}"
    if found := re.match(r"Could not override '([^']+)'", text):
        parent = getattr(cause, "parent_node", None)
        if isinstance(cause, OmegaConfBaseException) and isinstance(parent, DictConfig):
            above = str(cause.full_key).removesuffix(str(cause.key))
            known = [str(key) for key in parent if key not in ("hydra", "_target_")]
            known += [] if above else groups(request.folders)
            advice = nearest(str(cause.key), known, above)
            if not known:  # an open dict, such as param_groups.lr_scale
                return f"{found[1]} adds a key, so it needs a plus in front: +{found[1]}=..."
            return (
                f"{found[1]} is not a key of this config.\n"
                f"{advice} To add it, write +{found[1]}=..."
            )
    if text.startswith("Ambiguous value"):
        override = next(each for each in request.overrides if key_of(each) in request.varied)
        return (
            f"{override} is a sweep over several values.\n"
            "Add --multirun, or write one value (thousands as 10_000)."
        )
    if isinstance(error, OmegaConfBaseException):
        return f"{error.full_key}: {text.splitlines()[0]}"
    detail = f": {str(cause).splitlines()[0]}" if cause and str(cause) else ""
    return text.partition("\nConfig search path")[0].strip() + detail
