"""Hooks into Python's import system."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

STAND_INS = {"horovod.torch": "abele_tools.run.horovod"}


def supply_horovod() -> None:
    """Make `horovod.torch` importable. This finder comes last, so a real Horovod wins."""
    sys.meta_path.append(_Horovod())


def supply(module: ModuleType) -> None:
    """Make `module` importable by its name, unless a file of that name is found."""
    sys.meta_path.append(_Ready(module))


def after_import(names: Sequence[str], action: Callable[[ModuleType], None]) -> None:
    """Call `action` when one of the modules is imported, unless another of them is importing it."""
    sys.meta_path.insert(0, _Watcher(names, action))
    for name in names:
        if name in sys.modules:
            action(sys.modules[name])


class _Horovod:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        ours = getattr(sys.modules.get("horovod"), "__loader__", None) is self
        if name == "horovod" or (ours and name in STAND_INS):
            loader: Any = self
            return ModuleSpec(name, loader, is_package=name == "horovod")
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in STAND_INS:
            source = importlib.import_module(STAND_INS[module.__name__])
            names = [*source.__all__, "__all__", "__doc__", "__getattr__"]
            vars(module).update({name: getattr(source, name) for name in names})


class _Ready:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if name == self._module.__name__ else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        pass


class _Watcher:
    def __init__(self, names: Sequence[str], action: Callable[[ModuleType], None]) -> None:
        self._names, self._action = names, action
        self._depth = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            vars(spec.loader)["exec_module"] = self._then_act(spec.loader.exec_module)
        return spec

    def _then_act(self, execute: Callable[[ModuleType], None]) -> Callable[[ModuleType], None]:
        def execute_then_act(module: ModuleType) -> None:
            self._depth += 1
            try:
                execute(module)
            finally:
                self._depth -= 1
            if not self._depth:
                self._action(module)

        return execute_then_act
