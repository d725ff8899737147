"""The op table: each module here has the `CASES` of one family of ops."""

import importlib
import pkgutil

from gpulab.bench.case import Case


def all_cases() -> list[Case]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [case for module in modules for case in module.CASES]
