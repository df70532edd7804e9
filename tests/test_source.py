"""The source has no two classes of one name, and no import circle but those that are explained."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import clickpen

# The imports that close a circle at run time, each with its reason.
CIRCLES = {
    ("clickpen.llm.providers.http_model", "clickpen.llm.providers.transport"): "delays the SDKs",
    ("clickpen.core.machine", "clickpen.core.diagram"): "a notebook asks a machine to draw itself",
}


def test_no_two_classes_share_a_name_unless_both_are_public():
    trees = (ast.parse(path.read_bytes()) for path in Path(clickpen.__file__).parent.rglob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # Both classes of each name are public, in the Python API or as an OpenAPI schema.
    public = dict.fromkeys(["Register", "Run", "Step", "Stop"], 2)
    assert {name: count for name, count in counts.items() if count > 1} == public


def test_imports_form_no_circle_but_for_annotations_in_the_core():
    graph = grimp.build_graph("clickpen", cache_dir=None)
    executed = grimp.build_graph("clickpen", exclude_type_checking_imports=True, cache_dir=None)
    for importer, imported in CIRCLES:
        assert executed.direct_import_exists(importer=importer, imported=imported)
    imports = {}
    for module in graph.modules:
        # The top package lists its lazy exports for type checkers, and imports none of them.
        source = executed if module == "clickpen" or module.startswith("clickpen.core") else graph
        found = source.find_modules_directly_imported_by(module)
        imports[module] = {other for other in found if (module, other) not in CIRCLES}
    TopologicalSorter(imports).prepare()  # This raises CycleError, which names the circle.
