"""The Python state that a module's `forward` can read or write: its attributes, and the variables that it names."""

import collections
import contextlib
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardfit import torch_private
from shardfit.train.generator_state import GENERATOR_TYPES

_CONSTANTS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size, enum.Enum)
_CONTAINERS = (dict, list, set, collections.deque)
_DEPTH = 4  # of references to follow from a module
_MOST_ITEMS = 256  # of a container whose items are followed. A larger one holds data, not settings
# What FSDP and others put on an instance, and `forward` never uses.
_OVERRIDES = frozenset(dir(nn.Module)) - {"forward"}
_LIBRARIES = frozenset(("torch", "numpy", *sys.stdlib_module_names)) - {"__main__"}  # which hold no model's state
_ABSENT = object()


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS)


class ModuleState:
    """A snapshot. Modules with equal `description` and `integers` differ only in the values of their tensors."""

    def __init__(self, module: nn.Module) -> None:
        modules = list(module.modules())
        self.integers: list[int] = []  # the modules' own attributes of that type
        self.generators: list[object] = []  # of random numbers, whose state it does not hold
        self.has_iterator = False  # which could not be put back
        self._numbers = {id(inner): number for number, inner in enumerate(modules)}
        self._containers: list[tuple[Any, tuple[Any, ...]]] = []
        self._variables: list[tuple[Any, str, object]] = []  # a namespace, a class or a cell, a name, and its value
        self.description = tuple(map(self._describe_module, modules))

    def has_changed(self) -> bool:
        return any(self._changes())

    def restore(self) -> None:
        _assign(*self._changes())

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """For a while."""
        containers, variables = self._changes()
        now = [(c, _items(c)) for c, _ in containers], [(o, name, _read(o, name)) for o, name, _ in variables]
        _assign(containers, variables)
        try:
            yield
        finally:
            _assign(*now)

    def _changes(self) -> tuple[list[tuple[Any, tuple[Any, ...]]], list[tuple[Any, str, object]]]:
        containers = [(c, items) for c, items in self._containers if (c or items) and not _are_same(_items(c), items)]
        variables = [(o, name, value) for o, name, value in self._variables if not _is_same(_read(o, name), value)]
        return containers, variables

    def _describe_module(self, module: nn.Module) -> object:
        attributes = vars(module)
        hooks = torch_private.hook_tables(attributes)
        self._containers += [(table, _items(table)) for table in (attributes, *hooks.values())]
        found: list[object] = [type(module), self._describe(type(module), _DEPTH)]
        for name, value in attributes.items():
            if type(value) is int:
                self.integers.append(value)
                found.append(name)
            elif name not in hooks and name not in _OVERRIDES and not name.startswith("__"):
                found.append((name, self._describe(value, _DEPTH)))
        return tuple(found)

    def _describe(self, value: Any, depth: int) -> object:
        if isinstance(value, _CONSTANTS):
            return type(value), value
        if isinstance(value, Tensor):
            return self._describe_tensor(value, depth)
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        if depth == 0 or isinstance(value, types.ModuleType):
            return type(value), id(value)
        if isinstance(value, tuple):
            return tuple(self._describe(item, depth - 1) for item in value[:_MOST_ITEMS])
        if isinstance(value, _CONTAINERS):
            self._numbers[id(value)] = len(self._numbers)
            self._containers.append((value, items := _items(value)))
            return (id(value), len(value)) if len(value) > _MOST_ITEMS else self._describe(items, depth)
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__), depth)
        if isinstance(value, functools.partial):
            return self._describe((value.func, *value.args, *value.keywords.items()), depth)
        self._numbers[id(value)] = len(self._numbers)
        if isinstance(value, types.FunctionType):
            return id(value.__code__), self._describe_function(value, depth)
        if isinstance(value, type):
            return id(value), self._describe_class(value, depth)
        if isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
            return type(value)
        self.has_iterator |= isinstance(value, Iterator)
        if isinstance(attributes := getattr(value, "__dict__", None), dict) and attributes:
            return type(value), self._describe(attributes, min(depth, 2))
        return type(value), id(value)

    def _describe_tensor(self, tensor: Tensor, depth: int) -> object:
        self._containers.append((vars(tensor), _items(vars(tensor))))
        public = tuple(item for item in vars(tensor).items() if not item[0].startswith("_"))
        attributes = tuple((name, self._describe(value, depth - 1)) for name, value in public) if depth else None
        return type(tensor), tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad, attributes

    def _describe_class(self, kind: type, depth: int) -> object:
        """Its `forward`, and the methods and attributes that this names, directly or through others."""
        classes = [base for base in kind.__mro__ if not _is_of_library(base.__module__)]
        names, variables, functions = ["forward"], [], []
        for name in names:  # which grows
            for owner in (base for base in classes if name in vars(base)):
                value = vars(owner)[name]
                function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                if isinstance(function, types.FunctionType):
                    functions.append(function)
                    names += [
                        each
                        for each in _names_in(getattr(inspect.unwrap(function), "__code__", function.__code__))
                        if each not in names
                    ]
                else:
                    variables.append((owner, name))
        return tuple(self._describe(function, depth) for function in functions), self._note(variables, depth)

    def _describe_function(self, function: types.FunctionType, depth: int) -> object:
        """The variables that it names, also those in a Python module that it names."""
        variables: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in function.__closure__ or ()]
        if _is_of_library(function.__globals__.get("__name__")):
            return self._describe(getattr(function, "__wrapped__", None), depth)
        names = _names_in(function.__code__)
        imported = [vars(value) for value in map(function.__globals__.get, names) if _is_scripts_module(value)]
        variables += [(space, name) for space in (function.__globals__, *imported) for name in names if name in space]
        return self._note(variables, depth)

    def _note(self, variables: list[tuple[Any, str]], depth: int) -> object:
        found = [(owner, name, _read(owner, name)) for owner, name in variables]
        self._variables += found
        return tuple(self._describe(value, depth - 1) for *_, value in found)


def _names_in(code: types.CodeType) -> list[str]:
    inner = [name for value in code.co_consts if isinstance(value, types.CodeType) for name in _names_in(value)]
    return list(dict.fromkeys((*code.co_names, *inner)))


def _is_of_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_scripts_module(value: object) -> bool:
    return isinstance(value, types.ModuleType) and not _is_of_library(value.__name__)


def _items(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _are_same(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return len(first) == len(second) and (all(map(operator.is_, first, second)) or all(map(_is_same, first, second)))


def _is_same(first: object, second: object) -> bool:
    is_value = is_constant(first) or isinstance(first, types.MethodType)
    return first is second or (is_value and type(first) is type(second) and first == second)


def _read(owner: Any, name: str) -> object:
    try:
        return (
            (vars(owner) if isinstance(owner, type) else owner)[name]
            if name != "cell_contents"
            else owner.cell_contents
        )
    except (KeyError, ValueError):
        return _ABSENT


def _assign(containers: list[tuple[Any, tuple[Any, ...]]], variables: list[tuple[Any, str, object]]) -> None:
    for container, items in containers:
        container.clear()
        if isinstance(container, dict):
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                container[key] = value
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)
    for owner, name, value in variables:
        if value is not _ABSENT:
            (operator.setitem if isinstance(owner, dict) else setattr)(owner, name, value)
