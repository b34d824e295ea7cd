"""Running a user's file as `python FILE.py` would, without disturbing the libraries' own imports."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from sddenet.support.errors import blaming

PREFIX = "sddenet_user_"


def _is_hidden(name: str, folder: Path) -> bool:
    """Whether a library's module would be found in place of the one in `folder`, where a script would get its own."""
    machinery = importlib.machinery
    if name in ("sddenet", "__main__") or name in sys.builtin_module_names or machinery.FrozenImporter.find_spec(name):
        return False
    found = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else importlib.util.find_spec(name)
    own = machinery.PathFinder.find_spec(name, [str(folder)])
    return bool(found and own and found.origin != own.origin)


def _prefer_siblings(path: Path) -> None:
    """Let the files beside `path` import each other first. For all other code, their folder comes last."""
    folder = path.parent
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    names = {module.name for module in pkgutil.iter_modules([str(folder)])} - {path.stem}
    if not (hidden := {name for name in names if _is_hidden(name, folder)}):
        return
    package, plain_import = f"{PREFIX}{folder.as_posix().encode().hex()}", builtins.__import__
    if package in sys.modules:
        return
    sys.modules[package] = ModuleType(package)  # the hidden ones are imported as its parts
    sys.modules[package].__path__ = [str(folder)]

    def is_sibling(importer: dict[str, Any]) -> bool:
        """By its name too, which leaves out the packages of a virtual environment in the folder."""
        file, top = Path(importer.get("__file__") or ""), str(importer.get("__name__")).partition(".")[0]
        if top.startswith(PREFIX):
            return file.is_relative_to(folder)
        return top != "sddenet" and (file == folder / f"{top}.py" or file.is_relative_to(folder / top))

    def importing(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        if level or top not in hidden or not is_sibling(globals or {}):
            return plain_import(name, globals, locals, fromlist, level)
        module = plain_import(f"{package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{package}.{top}"]

    builtins.__import__ = importing


def run_file(path: Path) -> ModuleType:
    """Compiled afresh, because cached bytecode misses an edit that keeps the file's size and its time in seconds."""
    path = path.resolve()
    spec = importlib.util.spec_from_file_location(f"{PREFIX}{path.stem}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _prefer_siblings(path)
    with blaming(path):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module
