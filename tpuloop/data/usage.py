"""Which names a user's code reads and writes. It tells a counter from a cache without a trial."""

import collections
import dataclasses
import dis
import functools
import itertools
import sys
import sysconfig
from types import CodeType

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_SEEDING = {"seed", "manual_seed", "setstate", "set_state"}
_SCOPES = "ATTR", "METHOD", "GLOBAL", "DEREF"  # locals do not outlive a call


@dataclasses.dataclass
class Usage:
    named: set[str] = dataclasses.field(default_factory=set)  # in any way, even as text
    read: set[str] = dataclasses.field(default_factory=set)  # other than to update them
    written: set[str] = dataclasses.field(default_factory=set)
    updated: set[str] = dataclasses.field(default_factory=set)  # as in `self.count += 1`
    whole: set[str] = dataclasses.field(default_factory=set)  # `self.net(x)`, not `self.net.size`
    seeded: set[str] = dataclasses.field(default_factory=set)  # as in `self.rng.seed(index)`
    shuffled: set[str] = dataclasses.field(default_factory=set)  # as in `shuffle(self.files)`

    def add(self, other: "Usage") -> None:
        for kind, names in vars(other).items():
            getattr(self, kind).update(names)


@functools.lru_cache(maxsize=1024)
def usage_of(code: CodeType) -> Usage:
    usage = Usage(named={text for text in code.co_consts if isinstance(text, str)})
    usage.named.update(code.co_names)
    loads, stores = collections.defaultdict(set), collections.defaultdict(set)  # names, by line
    lines, line = dict(dis.findlinestarts(code)), None
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        line, name = lines.get(this.offset, line), this.argval
        action, _, scope = this.opname.partition("_")
        if action == "STORE" and scope in _SCOPES:
            stores[line].add(name)
        elif action == "LOAD" and scope in _SCOPES:
            loads[line].add(name)
            if following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                usage.whole.add(name)
            elif following.argval in _SEEDING:
                usage.seeded.add(name)
    for line in {*loads, *stores}:
        usage.read |= loads[line] - stores[line]
        usage.updated |= loads[line] & stores[line]
        usage.written |= stores[line]
        usage.shuffled |= loads[line] if "shuffle" in loads[line] else set()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            usage.add(usage_of(inner))
    return usage


def is_users(module_name: str | None) -> bool:
    """Whether a module is the user's own, and not Python's, tpuloop's or an installed one."""
    package = str(module_name).partition(".")[0]
    if package == "tpuloop" or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return not file.startswith(_INSTALLED)
