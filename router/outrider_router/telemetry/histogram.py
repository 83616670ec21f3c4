"""A histogram that is cheap enough to observe at every token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector


class Histogram:
    """prometheus_client's own takes a lock and scans its buckets. This is for one thread."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.reset(bounds)

    def reset(self, bounds: Sequence[float]) -> None:
        self._bounds = list(bounds)
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, int]]:
        names = [*(repr(bound).removesuffix(".0") for bound in self._bounds), "+Inf"]
        return list(zip(names, accumulate(self._counts), strict=True))


class HistogramFamily(Collector):
    """Shows `Histogram`s to prometheus_client, one for each set of label values."""

    def __init__(
        self, name: str, meaning: str, labels: list[str], members: dict[tuple[str, ...], Histogram]
    ) -> None:
        self._name = name
        self._meaning = meaning
        self._labels = labels
        self._members = members

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        for values, member in self._members.items():
            family.add_metric(values, member.buckets(), member.sum)
        yield family
