"""Recognizes a list of torchvision's transforms that `augment=imagenet` covers."""

from typing import Any

_NO_EFFECT = ("ToImage", "ToDtype", "ToPureTensor")
_POLICIES = {"TrivialAugmentWide": "trivial_wide", "RandAugment": "randaugment"}
_ORDER = ("RandomResizedCrop", "RandomHorizontalFlip", *_POLICIES, "Normalize", "RandomErasing")


def as_resized_crop(steps: list[Any]) -> str | None:
    """The overrides that draw from the same distribution, or None if there are none."""
    if not all(type(step).__module__.startswith("torchvision.") for step in steps):
        return None
    steps = [step for step in steps if type(step).__name__ not in _NO_EFFECT]
    named = {type(step).__name__: step for step in steps}
    in_order = [named[name] for name in _ORDER if name in named]
    if steps != in_order or _ORDER[0] not in named or named.keys() >= _POLICIES.keys():
        return None
    crop, flip = steps[0], named.get("RandomHorizontalFlip")
    erasing, normalize = named.get("RandomErasing"), named.get("Normalize")
    keys: dict[str, Any] = {"size": crop.size[0], "scale": list(crop.scale), "flip": bool(flip)}
    is_covered = [
        crop.size[0] == crop.size[1] and tuple(crop.ratio) == (3 / 4, 4 / 3),
        _interpolation(crop) == "bilinear" and crop.antialias,
        flip is None or flip.p == 0.5,
    ]
    for name in named.keys() & _POLICIES.keys():
        policy = named[name]
        keys |= {"policy": _POLICIES[name], "policy_interpolation": _interpolation(policy)}
        is_covered += [policy.num_magnitude_bins == 31 and not policy.fill]
        is_covered += [_interpolation(policy) in ("nearest", "bilinear")]
        if name == "RandAugment":
            keys |= {"policy_ops": policy.num_ops, "policy_magnitude": policy.magnitude}
    if normalize is not None:
        keys |= {"mean": list(normalize.mean), "std": list(normalize.std)}
    if erasing is not None:  # before a Normalize, zero would be another colour
        keys["erasing"] = erasing.p
        ranges = tuple(erasing.scale), tuple(erasing.ratio)
        is_covered += [normalize, ranges == ((0.02, 0.33), (0.3, 3.3)), erasing.value in (0, [0])]
    written = (f"augment.{key}={value}".replace(" ", "").lower() for key, value in keys.items())
    quoted = (f"'{each}'" if "[" in each else each for each in written)
    return " ".join(["augment=imagenet", *quoted]) if all(is_covered) else None


def _interpolation(step: Any) -> str:
    return getattr(step.interpolation, "value", step.interpolation)
