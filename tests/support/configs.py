import yaml


def config_keys(path):
    """The dotted keys that a file of `conf/` sets. A list counts as one key."""

    def under(tree, prefix):
        for name, value in tree.items():
            if isinstance(value, dict) and value:
                yield from under(value, f"{prefix}{name}.")
            elif name != "defaults" and not name.startswith("_"):
                yield f"{prefix}{name}"

    text = path.read_text()
    is_global = path.name == "config.yaml" or "@package _global_" in text
    return set(under(yaml.safe_load(text), "" if is_global else f"{path.parent.name}."))
