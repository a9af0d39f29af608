"""The axes and lines that templates/chart.html draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, override

from app.registry import ModelEntry


class Line(NamedTuple):
    name: str
    colour: str  # a class in styles/1-base.css
    points: Sequence[tuple[float, float]]
    detach_last: bool = False  # draws the last point as a lone dot: it was measured on other data


@dataclass(frozen=True)
class Axis:
    """A linear axis whose round ticks cover the values from `low` to `high`."""

    low: float
    high: float

    @property
    def ticks(self) -> list[float]:
        min_step = max(self.high - self.low, 1e-9) / 6
        power = 10 ** math.floor(math.log10(min_step))
        step = next(power * m for m in (1, 2, 2.5, 5, 10) if power * m >= min_step)
        first = math.floor(self.low / step)
        last = max(first + 1, math.ceil(self.high / step))
        return [n * step for n in range(first, last + 1)]

    def to_percent(self, value: float) -> float:
        """Return the position of `value`, from 0 at the first tick to 100 at the last."""
        ticks = self.ticks
        start, point, end = map(self.scale_value, (ticks[0], value, ticks[-1]))
        return round(100 * (point - start) / (end - start), 2)

    def scale_value(self, value: float) -> float:
        return value


class LogAxis(Axis):
    """A logarithmic axis, with a tick at each power of ten."""

    @property
    @override
    def ticks(self) -> list[float]:
        first = math.floor(math.log10(self.low))
        last = max(first + 1, math.ceil(math.log10(self.high)))
        return [10**n for n in range(first, last + 1)]

    @override
    def scale_value(self, value: float) -> float:
        return math.log10(value)


def assign_colours(entries: Sequence[ModelEntry]) -> list[str]:
    """Colour each model by its kind of body. In a pair of one kind, the second gets another."""
    colours = [entry.body for entry in entries]
    for right in range(1, len(colours), 2):
        if colours[right] == colours[right - 1]:
            colours[right] = "second"
    return colours
