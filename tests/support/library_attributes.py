"""Which attributes of the libraries have changed, found by looking at all of them and not at the registry."""

import fnmatch
import pkgutil
import sys
from types import FunctionType, ModuleType

LIBRARIES = ("torch", "accelerate", "transformers", "peft", "bitsandbytes", "diffusers", "safetensors")
_ABSENT = object()


def _owners():
    """Their modules, the classes in those, and two objects whose tables are neither a module's nor a class's."""
    import torch._dynamo
    from torch.distributed.tensor import DTensor

    modules = [module for name, module in sys.modules.copy().items() if name.partition(".")[0] in LIBRARIES and module]
    classes = [value for module in modules for value in vars(module).values() if issubclass(type(value), type)]
    classes = [kind for kind in classes if str(kind.__module__).partition(".")[0] in LIBRARIES]
    return [*modules, *classes, DTensor._op_dispatcher], torch._dynamo.config


def snapshot():
    """For each owner's id: the owner, and its attributes, with the contents of those that are tables."""
    owners, dynamo = _owners()
    attributes = {id(owner): (owner, dict(vars(owner))) for owner in owners}
    attributes[id(dynamo)][1].update({name: getattr(dynamo, name) for name in dynamo._config})
    for owner, values in attributes.values():
        if isinstance(owner, type):
            values["__bases__"] = list(owner.__bases__)
        values.update({name: _Table(value) for name, value in values.items() if _is_table(value)})
    return attributes


def _is_table(value):
    return issubclass(type(value), list | set | dict)


class _Table:
    """Only code counts. Numbers and text come and go in the libraries' own caches."""

    def __init__(self, table):
        entries = dict.values(table) if isinstance(table, dict) else table
        self.code = {id(entry): entry for entry in entries if callable(entry)}

    def ours(self):
        return {key for key, entry in self.code.items() if _is_ours(entry)}


def _is_ours(value):
    """A wrapper has the module of what it wraps, and globals of its own. Either may be ours."""
    home = value.__globals__.get("__name__") if type(value) is FunctionType else None
    return any(str(name).startswith("shardfit.") for name in (home, getattr(value, "__module__", None)))


def _differs(owner, name, old, new):
    if isinstance(old, _Table) and isinstance(new, _Table):
        # The libraries register code of their own as they run.
        return old.code.keys() != new.code.keys() if name == "__bases__" else old.ours() != new.ours()
    if old is _ABSENT and isinstance(new, ModuleType) and new.__spec__ and new.__spec__.loader:
        return False  # a submodule has been imported
    if old is _ABSENT and name in getattr(owner, "__dict__", {}).get("_class_to_module", ()):
        return False  # transformers fills its lazy modules on first use
    if old is None and not _is_ours(new):
        return False  # a library has filled a variable of its own
    return old is not new and any(map(_is_code, (old, new)))


def _is_code(value):
    return callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__get__")


def changes(before):
    """Pairs of an owner and the name of an attribute. In what was imported since, any code of ours is a change."""
    changed = []
    for key, (owner, now) in snapshot().items():
        if key in before:
            old = before[key][1]
            names = [n for n in now.keys() | old.keys() if _differs(owner, n, old.get(n, _ABSENT), now.get(n, _ABSENT))]
        else:
            names = [name for name, value in now.items() if isinstance(value, FunctionType | type) and _is_ours(value)]
        changed += [(owner, name) for name in names]
    return changed


def matches(target, owner, name):
    path, _, pattern = target.rpartition(".")
    named, value = pkgutil.resolve_name(path), getattr(owner, name, None)
    is_alias = _is_table(value) and getattr(named, pattern, None) is value  # one table may have several names
    return is_alias or (named is owner and fnmatch.fnmatchcase(name, pattern))


def shown(owner, name):
    return f"{getattr(owner, '__name__', type(owner).__name__)}.{name}"
