"""A notice board that all ranks can read even when their collectives are stuck."""

import json
import os
from typing import Any, NamedTuple

import torch.distributed as dist


class Failure(NamedTuple):
    status: int
    text: str


class Board:
    def __init__(self, store: Any) -> None:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"tpuloop/{attempt}", store)

    @classmethod
    def of_default_group(cls) -> "Board":
        """On a connection of its own: the group's is locked while it waits for a late rank."""
        store: Any = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        return cls(store.clone())

    def post(self, key: str, text: str) -> bool:
        """Whether this was the first notice under `key`. Only the first is kept."""
        first = self._store.add(f"{key}/count", 1) == 1
        if first:
            self._store.set(key, json.dumps(text))
        return first

    def read(self, key: str) -> str | None:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None

    def fail(self, failure: Failure) -> bool:
        return self.post("failure", f"{failure.status} {failure.text}")

    def failure(self) -> Failure | None:
        notice = self.read("failure")
        if notice is None:
            return None
        status, _, text = notice.partition(" ")
        return Failure(int(status), text)
