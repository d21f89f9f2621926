"""Finds a scenario from its built-in name or from `path.py:name`, and the other way round."""

import ast
import importlib
import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from kvcache import InvalidArgument
from stress.api.errors import ScenarioError
from stress.api.scenario import Scenario
from stress.check.actor import source_line
from stress.names import known

_MAX_SOURCE_BYTES = 4 << 20


def find(reference: str) -> Scenario:
    """Imports the file, if one is named. For a name that came from a replay file, ask `is_trusted` first."""
    file, _, name = reference.replace(".py::", ".py:").rpartition(":")  # pytest writes two colons
    if reference.endswith(".py"):
        file, name = reference, ""
    if not file:
        return built_in(reference)
    if not file.endswith(".py") or not Path(file).is_file():
        problem = f"{file} is not a Python file" if Path(file).exists() else f"there is no file {file}"
        raise InvalidArgument(f"{problem}; name a scenario as path/to/file.py:NAME")
    members = vars(_import(Path(file).resolve()))
    scenarios = {key: value for key, value in members.items() if isinstance(value, Scenario)}
    if (found := scenarios.get(name) or next((s for s in scenarios.values() if s.name == name), None)) is not None:
        return found
    if name in members:
        raise InvalidArgument(f"{name} in {file} is not a scenario: decorate it with @stress.scenario")
    problem = f"{file} has no scenario {name!r}" if name else f"name a scenario, as {file}:NAME"
    raise InvalidArgument(f"{problem}; it has {', '.join(scenarios) or 'none'}")


def built_in(name: str) -> Scenario:
    from stress.scenarios import SCENARIOS  # slow to import, and a user's own scenario needs none of them

    owners = [each.name for each in SCENARIOS.values() for mutant in each.mutants if mutant.name == name]
    if owners and name not in SCENARIOS:
        raise InvalidArgument(f"{name} is a mutant, and its scenario is {owners[0]}")
    return SCENARIOS[known(name, SCENARIOS, "scenario")]


def reference_to(scenario: Scenario) -> str | None:
    """None for one that no file has at its top level, such as a closure."""
    built_ins: dict[str, Scenario] = getattr(sys.modules.get("stress.scenarios"), "SCENARIOS", {})
    if built_ins.get(scenario.name) is scenario:
        return scenario.name
    members = getattr(inspect.unwrap(scenario.body), "__globals__", {})
    name = next((key for key, value in members.items() if value is scenario), None)
    if name is None or not str(members.get("__file__")).endswith(".py"):
        return None
    path = Path(members["__file__"]).resolve()
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{name}"


def is_trusted(reference: str) -> bool:
    """Whether a replay file's word is enough to load it: it is built in, or is plainly a scenario in this folder."""
    file, _, name = reference.rpartition(":")
    if not file:
        return not reference.endswith(".py")
    try:
        path = Path(file).resolve()
        if not (path.suffix == ".py" and path.is_relative_to(Path.cwd().resolve()) and path.is_file()):
            return False
        if reference.endswith(".py") or path.stat().st_size > _MAX_SOURCE_BYTES:
            return False
        return any(_defines(statement, name) for statement in ast.parse(path.read_bytes()).body)
    except (OSError, ValueError, SyntaxError, RuntimeError, MemoryError):
        return False


def _defines(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.FunctionDef):
        return statement.name == name and any(map(_is_decorator, statement.decorator_list))
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
        named = any(isinstance(target, ast.Name) and target.id == name for target in statement.targets)
        return named and _is_decorator(statement.value)
    return False


def _is_decorator(node: ast.expr) -> bool:
    while isinstance(node, ast.Call):
        node = node.func
    return ast.unparse(node) in ("scenario", "stress.scenario")


def _import(path: Path) -> ModuleType:
    """It can import its siblings, the package that it is in, and what is in the current folder."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(path):
            return module
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    sys.path[:0] = [] if str(root) in sys.path else [str(root)]
    sys.path += [folder for folder in (str(path.parent), str(Path.cwd())) if folder not in sys.path]
    package = ".".join(path.parent.relative_to(root).parts)
    name = f"{package}.{path.stem}" if package else path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InvalidArgument(f"{path} is not a Python file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        if isinstance(error, ScenarioError):
            raise
        raise ScenarioError(_import_problem(error, path, root), located=True) from None
    return module


def _import_problem(error: BaseException, path: Path, root: Path) -> str:
    sites = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename:
        sites.append((error.filename, error.lineno or 1))
    theirs = [site for site in sites if Path(site[0]).is_relative_to(root) and "site-packages" not in site[0]]
    where = source_line(theirs[-1] if theirs and theirs[-1][0] != __file__ else (str(path), 1))
    cause = error.msg if isinstance(error, SyntaxError) else error
    return f"{where}: cannot import {path.name}: {type(error).__name__}: {cause}"
