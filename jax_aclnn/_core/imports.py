"""Cooperation with optional packages, without importing them."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls `action` on the module now if it is loaded, or else as soon as someone imports it."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher(MetaPathFinder, Loader):
    """Lets the usual finders and loader import the module, and then removes itself."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]):
        self._name, self._action = name, action
        self._loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        if spec := importlib.util.find_spec(name):
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._action(module)
