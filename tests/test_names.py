"""No two modules define a type of one name, so that a search for it finds just one thing."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import tinyconv

PACKAGE = Path(tinyconv.__file__).parent
CAMEL_CASE = re.compile(r"_*[A-Z]\w*[a-z]\w*")


def assigned_names(node):
    """Yields the names that a module assigns outside its functions and classes."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Store):
            yield child.id
        elif not isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from assigned_names(child)


def types_defined(source):
    """Returns the classes at any depth, and the aliases, which are the globals in CamelCase."""
    module = ast.parse(source)
    classes = {node.name for node in ast.walk(module) if isinstance(node, ast.ClassDef)}
    return classes | set(filter(CAMEL_CASE.fullmatch, assigned_names(module)))


def test_classes_and_aliases_count_as_types():
    source = """
from other import Imported
T = TypeVar("T")
LIMIT = 4
Shape = tuple[int, ...]
if TYPE_CHECKING:
    _Base: TypeAlias = int
def build():
    Local = 1
    class Nested: ...
"""
    assert types_defined(source) == {"Shape", "_Base", "Nested"}


def test_no_two_modules_define_a_type_of_the_same_name():
    modules = defaultdict(list)
    for path in sorted(PACKAGE.rglob("*.py")):
        for name in types_defined(path.read_text(encoding="utf-8")):
            modules[name].append(path.relative_to(PACKAGE).as_posix())
    assert {name: paths for name, paths in modules.items() if len(paths) > 1} == {}
