"""Mix indexed datasets in fixed shares. The order is part of the checkpoint format."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from tpuloop.data import Composed, indexed_length
from tpuloop.errors import BadArgument


class Mix(Composed):
    """Samples of `datasets` in the proportions of `weights`: two lists, or two mappings by name.

    An epoch is just long enough to have every sample of every source, so smaller sources repeat.
    """

    def __init__(
        self,
        datasets: Sequence[Any] | Mapping[str, Any],
        weights: Sequence[float] | Mapping[str, float],
    ) -> None:
        sources, given = _by_name("datasets", datasets), _by_name("weights", weights)
        if len(given) != len(sources) or (
            isinstance(weights, Mapping) and given.keys() != sources.keys()
        ):
            raise BadArgument(
                f"Mix needs one weight for each dataset, but it has the datasets {list(sources)} "
                f"and weights for {list(given)}"
            )
        self.names, self.datasets = list(sources), list(sources.values())
        in_order = (
            [given[name] for name in sources] if isinstance(weights, Mapping) else given.values()
        )
        exact = [_fraction(*pair) for pair in zip(self.names, in_order, strict=True)]
        shares = [weight / sum(exact) for weight in exact]
        self._sizes = [indexed_length(f"Mix's dataset {k}", v) for k, v in sources.items()]
        self._length = max(map(math.ceil, map(operator.truediv, self._sizes, shares)))
        if self._length >= 2**62:
            raise BadArgument("Mix's weights are so uneven that an epoch would have no end")

        quotas = [share * self._length for share in shares]
        self._counts = list(map(math.floor, quotas))
        by_remainder = sorted(range(len(quotas)), key=lambda number: -(quotas[number] % 1))
        for number in by_remainder[: self._length - sum(self._counts)]:
            self._counts[number] += 1

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        """Each source takes evenly spaced places among those that earlier sources have left."""
        place, places = range(self._length)[index], self._length
        for dataset, size, count in zip(self.datasets, self._sizes, self._counts, strict=True):
            taken = place * count // places
            if (place + 1) * count // places > taken:
                rest = count % size  # a last, partial pass is spread over the whole source
                beyond = taken - (count - rest)
                return dataset[taken % size if beyond < 0 else beyond * size // rest]
            place, places = place - taken, places - count
        raise AssertionError("the last source takes all the places that are left")

    def __repr__(self) -> str:
        parts = [
            f"{name} {count / self._length:.1%} ({size:,} samples, {count / size:.3g}x an epoch)"
            for name, size, count in zip(self.names, self._sizes, self._counts, strict=True)
        ]
        return f"Mix: {', '.join(parts)}"


def _by_name(what: str, items: Any) -> dict[Any, Any]:
    items = items.tolist() if what == "weights" and hasattr(items, "tolist") else items
    if not isinstance(items, list | tuple | Mapping) or not items:
        raise BadArgument(f"Mix's {what} should be a list or a mapping of some, not {items!r:.60}")
    if isinstance(items, Mapping):
        return dict(items)
    return {f"#{number}": item for number, item in enumerate(items)}


def _fraction(name: str, weight: Any) -> Fraction:
    """As it was written, so that 0.1 is a tenth."""
    if isinstance(weight, bool) or not (
        isinstance(weight, numbers.Real) and 0 < float(weight) < math.inf
    ):
        raise BadArgument(
            f"Mix's weight for dataset {name} should be a finite number above 0, not {weight!r}. "
            "To leave a dataset out, remove it."
        )
    return Fraction(str(weight))
