import ast
from pathlib import Path

import hfcollate

PACKAGE = Path(hfcollate.__file__).parent
LAYERS = [
    {"jit", "options", "tally"},
    {"ragged", "rng"},
    {"columns", "limits", "rows", "row_format", "row_view", "tokenizer", "scattered", "reader"},
    {"engines", "words", "sentences"},
    {"steps"},
    {"collators", "applying", "views", "streams", "schema", "training_loop"},
    {"explore"},
]


def test_imports_run_one_way():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    upward = []
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("hfcollate"):
                targets = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upward += [(file.name, target) for target in targets if level[target] > level[own]]
    assert upward == []
