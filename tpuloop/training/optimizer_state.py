"""An optimizer's saved state goes to its parameters by name, in the groups that it had."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from tpuloop.checkpoint.read import Checkpoint
from tpuloop.errors import some
from tpuloop.state import State, parameters_of
from tpuloop.training import compatibility, entries


class OptimizerMatch:
    """Making one refuses an optimizer that is now built with other parameter groups."""

    def __init__(self, name: str, checkpoint: Checkpoint, state: State, outline: Any) -> None:
        self._optimizer, self._about = state.optimizers[name], checkpoint.about(name)
        self._changed = list(compatibility.changed_arguments(checkpoint, state, name))
        old_names, names = self._about["names"], entries.parameter_names(self._optimizer, state)
        known: dict[Any, Tensor] = entries.named_parameters(state)
        built = self._about.get("built groups")  # if hooks have changed the groups
        by_name = None not in names and (None not in old_names or built is not None)
        if not by_name:  # some are in no module, so only their order tells them apart
            old_names, names = range(len(old_names)), list(range(len(names)))
            known = dict(enumerate(parameters_of(self._optimizer)))
        saved = entries.in_groups(old_names, outline["param_groups"])
        fresh = entries.in_groups(names, self._optimizer.param_groups)

        if built is None or not by_name:
            built = saved[: len(self._about["built"])]
        moved = _members(built) ^ _members(fresh)
        moved |= {(label, 0) for label in old_names if label is not None and label not in known}
        if moved or len(built) != len(fresh):
            labels = some(sorted({str(label) for label, _ in moved}))
            raise compatibility.refusal(checkpoint, f"{name} has other parameter groups ({labels})")

        self.groups = [[known[label] for label in group] for group in fresh]
        self._regroups = built != saved
        if self._regroups:
            # A parameter with no name has left the model, and so it trains nothing.
            self.groups = [[known[label] for label in group if label in known] for group in saved]
        indices = [index for group in outline["param_groups"] for index in group["params"]]
        pairs = zip(old_names, indices, strict=True)
        self._index = {id(known[label]): index for label, index in pairs if label in known}

    def state_of(self, parameter: Tensor, saved: Any) -> Any:
        return saved["state"].get(self._index[id(parameter)], {})

    def _regroup(self, saved: Any) -> None:
        """Do again what hooks did to the groups."""
        optimizer = self._optimizer
        if self._regroups:
            del optimizer.param_groups[len(self.groups) :]
            for group, parameters in zip(optimizer.param_groups, self.groups, strict=False):
                group["params"] = parameters
            for number in range(len(optimizer.param_groups), len(self.groups)):
                added = {**saved["param_groups"][number], "params": self.groups[number]}
                optimizer.param_groups.append(added)

    def load(self, saved: Any) -> None:
        optimizer = self._optimizer
        self._regroup(saved)
        groups = optimizer.state_dict()["param_groups"]
        fresh = [dict(group) for group in groups]
        for group, old in zip(groups, saved["param_groups"], strict=True):
            group.update({k: v for k, v in old.items() if k not in ("params", "param_names")})
        _take_new_arguments(groups, fresh, self._changed)

        parameters = parameters_of(optimizer)
        own = {n: values for n, p in enumerate(parameters) if (values := self.state_of(p, saved))}
        shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        optimizer.load_state_dict({**saved, "state": own | shared, "param_groups": groups})

        # torch has moved and cast the state to suit each parameter, which a fresh run does not do.
        if sorted(self._about["dtypes"]) == sorted(str(each.dtype) for each in parameters):
            for number, values in own.items():
                optimizer.state[parameters[number]].update(values)


def has_torchs_format(saved: Any) -> bool:
    """Wrappers such as Lookahead have a `state_dict` of their own making."""
    return isinstance(saved, dict) and "state" in saved and "param_groups" in saved


def load_wrapper(optimizer: Optimizer, saved: Any, changed: list[tuple[int, str]]) -> None:
    fresh = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    _take_new_arguments(optimizer.param_groups, fresh, changed)


def _take_new_arguments(groups: Any, fresh: Any, changed: list[tuple[int, str]]) -> None:
    """An argument that the user has changed wins over the saved one."""
    for number, key in changed:
        if number < len(groups):
            groups[number][key] = fresh[number][key]
            if key == "lr" and "initial_lr" in fresh[number]:
                groups[number]["initial_lr"] = fresh[number]["initial_lr"]


def _members(groups: list[list[Any]]) -> set[tuple[Any, int]]:
    return {(label, number) for number, group in enumerate(groups) for label in group}
