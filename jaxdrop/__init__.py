"""Dropout and momentum experiments in JAX. `public.py` lists the public names."""

import importlib.util
from typing import TYPE_CHECKING, Any

__version__ = "0.5.0"

if TYPE_CHECKING:
    from jaxdrop.public import *
else:

    def __getattr__(name: str) -> Any:
        """Loads JAX at the first use of a name, so that `jaxdrop --help` need not wait for it."""
        if name == "__all__":
            return __dir__()
        if name.startswith("_") or importlib.util.find_spec(f"jaxdrop.{name}"):
            raise AttributeError(f"module 'jaxdrop' has no attribute {name!r}")
        return getattr(importlib.import_module("jaxdrop.public"), name)

    def __dir__() -> list[str]:
        return [name for name in dir(importlib.import_module("jaxdrop.public")) if name[0] != "_"]
