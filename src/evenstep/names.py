"""Dotted names, of config keys and of modules."""


def is_under(name: str, parents: tuple[str, ...]) -> bool:
    """Whether the name is one of the parents, or lies inside one."""
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)
