"""Packages that only some features need."""

import importlib.util

from tropism.utils.errors import TropismError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Refuse the feature unless these modules, which the extra installs, can be imported."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise TropismError(
                f"{feature} needs the package {module}, from the extra {extra!r}. "
                f'In a clone of Tropism, run: pip install ".[{extra}]"'
            )
