"""What a teacher writes: a task, its starter, a reference and a budget."""

from __future__ import annotations

import inspect
import keyword
import re
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from typing import Any

from gpulab.course.measures import MEASURES
from gpulab.kernels.listing import Listing, normalised
from gpulab.runtime.compiler.formulas import Formula

_DECIMAL = re.compile(r"\d*\.\d+")


class Budget:
    """The most that a kernel may spend at the sizes `at`: `Budget({"n": 1024}, reads="2 * n", conflicts=0)`.

    A limit is a number, or a formula in those sizes. There are `reads` and `writes` of elements of global memory, its
    `transactions`, bank `conflicts`, and `per_thread` for the accesses of the busiest thread.
    """

    def __init__(self, at: Mapping[str, int], **limits: float | str) -> None:
        if not limits or not limits.keys() <= MEASURES.keys():
            raise ValueError(f"a budget limits some of {', '.join(MEASURES)}, not {', '.join(limits) or 'nothing'}")
        self.at, self.limits = dict(at), dict[str, int]()
        for measure, limit in limits.items():
            formula, decimals = _formula(str(limit))
            if unknown := sorted(formula.names - self.at.keys() - decimals.keys()):
                raise ValueError(f"the budget for {measure} uses {unknown[0]}, which is not among its sizes {self.at}")
            self.limits[measure] = formula(self.at | decimals)

    @property
    def label(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.at.items())

    def __str__(self) -> str:
        limits = (f"{limit:,} {MEASURES[measure].label}" for measure, limit in self.limits.items())
        return f"at {self.label}, at most {'; '.join(limits)}"


def _formula(limit: str) -> tuple[Formula, dict[str, Fraction]]:
    """A kernel's formulas have neither Python's `//` nor decimals, so each decimal becomes a name with a value."""
    names = {decimal: f"decimal_{decimal.replace('.', '_')}" for decimal in _DECIMAL.findall(limit)}
    try:
        formula = Formula(_DECIMAL.sub(lambda found: names[found[0]], limit.replace("//", "/")))
    except ValueError:
        raise ValueError(f"a limit is arithmetic with + - * / %, ceil_div, min and max, not {limit!r}") from None
    return formula, {name: Fraction(decimal) for decimal, name in names.items()}


@dataclass
class Exercise:
    """A kernel to write. `task` is Markdown, whose first line is the title. `starter` declares the tensors.

    `reference` is a NumPy function of the inputs. Those are standard normal, unless `inputs(random, **sizes)` returns
    some of them in a dict. `sizes` has lists to try in place of the usual awkward ones. `advice` ends the hint for an
    answer that is over its budget, and `afterwards` is a code cell that follows the exercise.
    """

    name: str
    task: str
    _: KW_ONLY
    starter: str
    reference: Callable[..., Any]
    budget: Budget
    inputs: Callable[..., Mapping[str, Any]] | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)
    rtol: float | None = None
    advice: str = ""
    afterwards: str = ""

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or keyword.iskeyword(self.name):
            raise ValueError(f"an exercise's name becomes its kernel's variable, so it cannot be {self.name!r}")
        self.title, _, self.text = (part.strip("\n") for part in inspect.cleandoc(self.task).partition("\n"))
        self.starter = textwrap.dedent(normalised(self.starter)).strip()
        self.afterwards = textwrap.dedent(self.afterwards).strip()
        self.declared = Listing(self.starter, "the starter").parse(self.name)
        if self.declared.first_output is None:
            raise ValueError(f"{self.name}: the starter must declare the tensors, as in `output float y[n];`")
        if set(self.budget.at) != set(self.declared.sizes):
            raise ValueError(f"{self.name}: the budget needs a number for each of {', '.join(self.declared.sizes)}")

    def is_untouched(self, source: str) -> bool:
        return source.split() == self.starter.split()
