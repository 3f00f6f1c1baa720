"""Join a script and the modules of this package that it imports into one self-contained file."""

import ast
import functools
from pathlib import Path


@functools.cache
def bundle_script(name: str) -> str:
    """Return the source of the script `name` in this folder, with its relative imports inlined."""
    script = Path(__file__).with_name(name)
    imports: set[str] = set()
    bodies: dict[Path, str] = {}

    def add_module(path: Path) -> None:
        source = path.read_text(encoding="utf-8")
        docstring, *statements = ast.parse(source).body
        header_end = docstring.end_lineno
        for node in statements:
            if isinstance(node, ast.ImportFrom) and node.level:
                imported = path.parents[node.level - 1].joinpath(*str(node.module).split("."))
                if imported.with_suffix(".py") not in bodies:
                    add_module(imported.with_suffix(".py"))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                imports.add(ast.unparse(node))
            else:
                break
            header_end = node.end_lineno
        title = _docstring(path).splitlines()[0]
        code = "\n".join(source.splitlines()[header_end:]).strip()
        bodies[path] = f"# ---- {title}\n\n{code}"

    add_module(script)
    header = f'"""{_docstring(script)}\n"""\n\n' + "\n".join(sorted(imports))
    return "\n\n\n".join([header, *bodies.values()]) + "\n"


def _docstring(path: Path) -> str:
    return ast.get_docstring(ast.parse(path.read_bytes())) or ""
