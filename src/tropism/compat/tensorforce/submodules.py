"""Makes the modules inside Tensorforce's packages importable, without a file for each."""

import sys


def alias(package: str, *names: str) -> None:
    """Make each `package.name` a further name of that module, as `os` does for `os.path`."""
    for name in names:
        setattr(sys.modules[package], name, sys.modules[package])
        sys.modules[f"{package}.{name}"] = sys.modules[package]
