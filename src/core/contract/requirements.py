"""An entry of a spec's `requires`. Workers read these too, and may lack `packaging`."""

import operator
import re
from typing import NamedTuple, Self

_COMPARISONS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_RELEASE = r"\d+(?:\.\d+)*"
_BOUND = rf"({'|'.join(_COMPARISONS)})({_RELEASE})"


class Requirement(NamedTuple):
    module: str
    specifier: str
    """Such as `>=0.36,<1`. Empty if any version will do."""

    @classmethod
    def parse(cls, text: str) -> Self:
        pattern = rf"([\w.]+)({_BOUND}(?:,{_BOUND})*)?"
        if not (match := re.fullmatch(pattern, text.replace(" ", ""))):
            raise ValueError(f'requires takes modules, as in "peft" or "peft>=0.17"; got {text!r}')
        return cls(match[1], match[2] or "")

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def admits(self, version: str) -> bool:
        """A nightly or a local build, such as 2.8.0.dev1+cpu, counts as its release."""
        bounds = re.findall(_BOUND, self.specifier)
        return all(_COMPARISONS[sign](_release(version), _release(bound)) for sign, bound in bounds)


def _release(version: str) -> list[int]:
    match = re.search(_RELEASE, version)
    numbers = [int(number) for number in match[0].split(".")] if match else []
    while numbers[-1:] == [0]:  # 2.8.0 is 2.8
        numbers.pop()
    return numbers
