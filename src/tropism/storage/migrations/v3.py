"""The migrations from format 2 to format 3.

Format 3 has further settings. Each gets the value with which training goes on as it began.
"""

from typing import Any

from tropism.core.settings import flatten_settings
from tropism.core.types import HostArray


def _complete(algorithm: Any, settings: dict[str, Any]) -> list[str]:
    """Add the settings that format 2 lacked, and return their dotted names."""
    added: dict[str, Any] = {"correlated_noise": False, "explore": False, "explore_weight": None}
    added |= {"limits": {}, "max_action_change": None}
    if "burn_in" in settings:
        added |= {"hindsight": 0, "scale_values": False}
    if str(algorithm).lower() == "sac":
        added |= {"policy_delay": 1, "pessimism": 1.0}
    if str(algorithm).lower() == "dqn" and settings.get("gradient_steps", 0) is None:
        steps_apart = 16 if settings["network"]["recurrent"] else 4
        count = max(round(settings["update_every"] / steps_apart), 1)
        settings["gradient_steps"] = added["gradient_steps"] = count
    network: dict[str, Any] = {"ignore": [], "codes": []}
    network |= {"critic_hidden": None, "critic_layer_norm": False, "critic_action_gain": 1.0}
    network |= {"images": None, "sets": {}, "ordered": [], "pointers": {}, "joint": None}
    network |= {"item_size": 32, "item_layers": 2, "critic_only": []}
    settings.update(added | settings | {"network": network | settings.get("network", {})})
    return [name for name, _ in flatten_settings({**added, "network": network})]


def settings(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    if "settings" in header:
        _complete(header.get("algorithm"), header["settings"])
    if header.get("algorithm") == "dqn" and "gradient_steps" in header.get("automatic", ()):
        header["automatic"].remove("gradient_steps")  # Its default has changed.


def statistics(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    """Start each share of zeros at 0, from where training moves it gradually."""
    for name in [name for name in arrays if name.endswith("numbers/moments/seen")]:
        arrays[name.removesuffix("moments/seen") + "zero_share"] = 0 * arrays[name]


def counters(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    header.update(planned_after=0, planned_steps=None)


def study(header: dict[str, Any], arrays: dict[str, HostArray]) -> None:
    settings = header["algorithm"]
    header["left_at_default"] += _complete(settings.get("algorithm"), settings)
