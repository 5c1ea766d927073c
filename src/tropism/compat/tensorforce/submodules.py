"""Makes the modules inside Tensorforce's packages importable, without a file for each."""

import sys


def alias(package: str, *names: str) -> None:
    """Register each `package.name` as an alias of the module, as `os` registers `os.path`."""
    for name in names:
        setattr(sys.modules[package], name, sys.modules[package])
        sys.modules[f"{package}.{name}"] = sys.modules[package]
