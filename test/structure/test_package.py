"""What keeps the package readable, beyond the rooms that import-linter holds."""

import ast
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

import grimp

from support.checkout import ROOT


def circle_in(package):
    """grimp reads the source, so it counts imports under TYPE_CHECKING and inside functions."""
    graph = grimp.build_graph(package, exclude_type_checking_imports=False, cache_dir=None)
    assert graph.count_imports()
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_no_files_import_each_other_in_a_circle():
    circle = circle_in("amr_trt")
    assert not circle, " imports ".join(circle)


def test_a_circle_counts_though_python_never_runs_into_it(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "a": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from ring import b",
        "b": "def late():\n    from ring import c",
        "c": "from ring import a",
    }
    (tmp_path / "ring").mkdir()
    for name, source in sources.items():
        (tmp_path / f"ring/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert set(circle_in("ring")) == {"ring.a", "ring.b", "ring.c"}


def test_no_two_classes_share_a_name():
    """A leading underscore does not make another name."""
    places = defaultdict(list)
    for path in sorted(ROOT.glob("amr_trt/**/*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert "UserError" in places
    shared = [f"{name}: {', '.join(found)}" for name, found in places.items() if len(found) > 1]
    assert not shared, "\n".join(shared)
