"""A check for optional dependencies."""

import importlib.util

from tropism.utils.errors import TropismError


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Raise an error that names the extra to install, unless all the modules are available."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise TropismError(
                f"{feature} needs the package {module}, from the extra {extra!r}. "
                f'In a clone of Tropism, run: pip install ".[{extra}]"'
            )
