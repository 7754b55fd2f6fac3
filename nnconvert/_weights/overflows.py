"""The values that a cast could not hold, counted for each tensor as it is written."""

from collections import Counter

from nnconvert._wording import listing, plural


class Overflows(Counter[str]):
    def add(self, name: str, count: int) -> None:
        self[name] += count

    def note(self, dtype: str) -> str:
        return f"overflow: {plural(self.total(), 'value')} did not fit {dtype}, in {listing(list(self))}"
