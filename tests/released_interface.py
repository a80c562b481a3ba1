"""Read what a copy of the project offers to other programs: its names, their parameters and its flags.

After a release, pin it from a checkout of that commit:

    python tests/released_interface.py CHECKOUT > tests/fixtures/released/interface-COMMIT.json
"""

import argparse
import ast
import functools
import importlib
import inspect
import json
import runpy
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch


def load(root: Path, script: str) -> ModuleType:
    """Import a script, which is named by its path without .py, as in "grpo" or "examples/ask"."""
    path = root / script
    with patch.object(sys, "path", [str(root), str(path.parent), *sys.path]):
        return importlib.import_module(path.name)


def find(module: ModuleType, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), module)


def parameters(function: Any) -> list[str]:
    """Its parameters in order, with = after each that a call may leave out."""
    words = []
    for name, parameter in inspect.signature(function).parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_optional = is_variadic or parameter.default is not parameter.empty
        words.append(name + "=" if is_optional else name)
    return words


def defined_names(body: list[ast.stmt], owner: str = "") -> dict[str, bool]:
    """What a module or a class defines, and whether each is a function or a class."""
    names = {}
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names[owner + node.name] = True
        if isinstance(node, ast.ClassDef):
            names |= defined_names(node.body, owner=f"{owner}{node.name}.")
        # An annotated name in a class is a field, which the class's own parameters cover.
        if isinstance(node, ast.Assign) or (isinstance(node, ast.AnnAssign) and not owner):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for part in ast.walk(target):
                    if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                        names[owner + part.id] = False
    return names


class FoundParser(BaseException):
    """Ends a script at the moment when it would read its command line. No script catches it."""


def accepted_flags(parser: argparse.ArgumentParser, command: str = "") -> set[str]:
    """Each flag and each of its choices, as in --reward and --reward=refute. A subcommand's read measure:--r."""
    flags = set()
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                flags |= accepted_flags(subparser, command=f"{name}:")
        for flag in action.option_strings:
            flags.add(command + flag)
            flags.update(f"{command}{flag}={choice}" for choice in action.choices or ())
    return flags


def flags_of(path: Path) -> set[str]:
    """Run a script as far as its parser, and ask that. The help text would not do, since prose names flags too."""

    def stop(parser: argparse.ArgumentParser, *_: Any) -> NoReturn:
        raise FoundParser(parser)

    stopping = patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_known_intermixed_args=stop)
    try:
        with stopping, patch.object(sys, "argv", [str(path)]):
            runpy.run_path(str(path), run_name="__main__")
    except FoundParser as found:
        return accepted_flags(found.args[0])
    return set()


def interface(root: Path, script: str) -> dict[str, Any]:
    path, module = root / f"{script}.py", load(root, script)
    names: dict[str, str | None] = {}
    for name, is_definition in defined_names(ast.parse(path.read_text("utf-8")).body).items():
        try:
            names[name] = " ".join(parameters(find(module, name))) if is_definition else None
        except (TypeError, ValueError):  # A property has no parameters to read, and nor has an exception.
            names[name] = None
    return {"names": names, "flags": " ".join(sorted(flags_of(path)))}


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    paths = sorted([*checkout.glob("*.py"), *checkout.glob("examples/**/*.py")])
    scripts = [path.relative_to(checkout).with_suffix("").as_posix() for path in paths]
    print(json.dumps({script: interface(checkout, script) for script in scripts}, indent=1))
