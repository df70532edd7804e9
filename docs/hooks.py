"""Lets MkDocs build pages whose links are written for a clone.

The README becomes the home page, and each file outside docs/ that a page links to becomes a page.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"(?<=\]\()(?!https?:|#)[^)#\s]+(?=[)#])")


def on_files(files, config):
    pages = {f"docs/{page.src_uri}": page for page in files.documentation_pages()}
    waiting = ["README.md", *pages]
    done = set(waiting)

    def relinked(text, source):
        def link(found):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(source), found[0]))
            if target not in done and not target.startswith("docs/") and (ROOT / target).exists():
                done.add(target)
                waiting.append(target)
            return posixpath.relpath(place(target), posixpath.dirname(place(source)) or ".")

        return LINK.sub(link, text)

    while waiting:
        source = waiting.pop()
        text = relinked(read(source), source) if source.endswith(".md") else shown(source)
        if source in pages:
            pages[source].content_string, pages[source].abs_src_path = text, None
        else:
            level = InclusionLevel.INCLUDED if source == "README.md" else InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, place(source), content=text, inclusion=level))
    return files


def place(source):
    """Where a path of the repository is in the site."""
    if source.startswith("docs/"):
        return source.removeprefix("docs/")
    return "index.md" if source == "README.md" else f"source/{source.removesuffix('.md')}.md"


def read(source):
    return (ROOT / source).read_text("utf-8")


def shown(source):
    if (path := ROOT / source).is_dir():
        names = sorted(each.name for each in path.iterdir() if each.is_file())
        return f"# {source}\n\n" + "".join(f"- `{name}`\n" for name in names)
    return f"# {source}\n\n`````{path.suffix.lstrip('.')}\n{read(source)}`````\n"
