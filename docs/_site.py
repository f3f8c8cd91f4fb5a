"""What MkDocs needs to build the site from pages that are written to be read in the repository."""

import posixpath
import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
#: The pages outside docs/, and their names in the site.
OUTSIDE = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}
LINK = r"\[([^][]*)\]\((?!\w+:|#)([^)#\s]+)(#[^)\s]*)?\)"


def in_site(path):
    """Where a file of the repository is in the site, or None."""
    return path.removeprefix("docs/") if path.startswith("docs/") else OUTSIDE.get(path)


def on_config(config):
    """The nav is the README's table of pages. A row that starts with words is a section."""
    config.nav, seen = [{"Home": "index.md"}], set()
    for row in re.findall(r"^\|(.*)", (ROOT / "README.md").read_text(), re.MULTILINE):
        pages = []
        for title, path, anchor in re.findall(LINK, row):
            if path.endswith(".md") and in_site(path) and not anchor and path not in seen:
                seen.add(path)
                pages.append({title: in_site(path)})
        title = row.split("|")[0].strip(" *")
        if pages and title and not re.search(LINK, title):
            pages = [{title[0].upper() + title[1:]: pages}]
        config.nav += pages
    if "CONTRIBUTING.md" not in seen:
        config.nav.append({"Contributing": OUTSIDE["CONTRIBUTING.md"]})


def on_files(files, config):
    for path, name in OUTSIDE.items():
        files.append(File.generated(config, name, abs_src_path=str(ROOT / path)))


def on_page_markdown(markdown, page, **_):
    """Point links into the site. One to a file that only the repository has becomes its path."""
    folder = Path(page.file.abs_src_path).parent.relative_to(ROOT).as_posix()

    def relink(match):
        _, text, target, anchor = match.groups("")
        path = posixpath.normpath(posixpath.join(folder, target))
        if match[1] or not (ROOT / path).exists():  # Code; or a broken link, for MkDocs to report.
            return match[0]
        if name := in_site(path):
            return f"[{text}]({name}{anchor})"
        return f"`{path}`" if text.strip("`/") == path else f"{text} (`{path}`)"

    return re.sub(rf"(```.*?```|`[^`]*`)|{LINK}", relink, markdown, flags=re.DOTALL)


class Docstrings(griffe.Extension):
    """Make Markdown of the docstrings: fence their examples, which are bare `>>>` blocks."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            text = obj.docstring.value.replace("::\n", ":\n")
            obj.docstring.value = re.sub(r"(?m)^>>>.*(\n.+)*", r"```pycon\n\g<0>\n```", text)
