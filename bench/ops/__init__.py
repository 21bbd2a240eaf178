"""The benchmark's rows. Each module here is one op family, and defines `cases()`."""

import importlib
import pkgutil
from collections.abc import Iterator

from bench.case import Case


def all_cases() -> Iterator[Case]:
    for module in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{module.name}").cases()
