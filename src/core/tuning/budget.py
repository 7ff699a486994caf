"""How a tune shares its time between the search, the confirmations and their prompts."""

import math
import time

from ..config.settings import RunSettings
from ..results.model import Row
from .search import EAGER, Candidate, Search

DEFAULT_BUDGET_S = 1800

_CONFIRMING_FACTOR = 1.5
"""A confirmation's time over a search row's: it has more generations and checks."""
_PROMPTS_SHARE = 0.25
"""The most of the budget that the search leaves for the confirmation's further prompts."""
_PAGE_S = 5
_MARGIN = 1.2
"""A factor on estimates, since start-up, workers and generations vary in time."""


class Budget:
    def __init__(
        self,
        settings: RunSettings,
        deadline: float,
        search: Search,
        confirmed: dict[Candidate, Row],
        prompts: tuple[int, int],
    ) -> None:
        """`confirmed` has the rows of the first confirmation.

        `prompts` are the numbers of those of the search, and of those that are held out.
        """
        self.deadline = deadline - _PAGE_S
        self._settings, self._search, self._confirmed = settings, search, confirmed
        self._total_s = settings.budget or DEFAULT_BUDGET_S
        self._overhead_s = self._total_s - self.left_s
        # A search row's time already includes that many.
        self._least_prompts, self._most_prompts = min(prompts), prompts[1]

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    def for_a_row_s(self) -> float:
        """The most that a row of the search may take. What wins must still be confirmed."""
        prompts_s = min(self._further_prompts_s(), _PROMPTS_SHARE * self._total_s)
        left_s = self.left_s - self._confirming_s(EAGER) - prompts_s
        return min(left_s - self._reserved_s(), left_s / (1 + self._factor))

    def needed_for_s(self, row_s: float) -> int:
        """A budget under which a resumed tune would start such a row: `for_a_row_s`, inverted."""
        needed_s = self._overhead_s + self._confirming_s(EAGER) + row_s
        needed_s += max(self._reserved_s(), row_s * self._factor)
        needed_s += min(self._further_prompts_s(), needed_s * _PROMPTS_SHARE / (1 - _PROMPTS_SHARE))
        return 10 * math.ceil(_MARGIN * needed_s / 10)

    def prompts_for(self, candidate: Candidate) -> int:
        """As many as fit, with time for the next best stack if this one misses a limit."""
        workers_s = self._factor * self._search.expected_s(candidate)
        eager_s = self._factor * self._search.expected_s(EAGER)
        spare_s = min(self.left_s - eager_s - 2 * workers_s, self._settings.timeout - workers_s)
        further = max(0, int(spare_s / self._prompt_s(candidate)))
        return min(self._most_prompts, self._least_prompts + further)

    def allows_repeating(self, candidate: Candidate, rows: list[Row], prompts: int) -> bool:
        """A confirmation with these rows and that many prompts. The next may take fewer prompts."""
        further_s = max(0, prompts - self._least_prompts) * self._prompt_s(candidate) / _MARGIN
        return sum(row.worker_s * row.repeats for row in rows) - further_s < self.left_s

    @property
    def _factor(self) -> float:
        return _CONFIRMING_FACTOR * self._settings.repeats

    def _reserved_s(self) -> float:
        """Time to confirm the best stack, and also the next best if the first is lossy."""
        if not (best := self._search.best()):
            return 0
        return (1 + self._search.rows[best].lossy) * self._confirming_s(best)

    def _confirming_s(self, candidate: Candidate) -> float:
        if candidate in self._confirmed:
            return 0
        return self._factor * self._search.expected_s(candidate)

    def _further_prompts_s(self) -> float:
        if not self._settings.quality_limits:  # no row's pictures are judged
            return 0
        return (self._most_prompts - self._least_prompts) * self._prompt_s(EAGER)

    def _prompt_s(self, candidate: Candidate) -> float:
        """Both eager and the stack draw each prompt."""
        times = (self._search.rows[each].overall_time for each in (EAGER, candidate))
        return _MARGIN * sum(each.median_ms for each in times if each) / 1000
