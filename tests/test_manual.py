"""Everything that a reader may copy runs: docstrings, pages, examples and notebooks."""

import doctest
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import decentjax as dj

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Its code needs PyTorch or Keras. tests/islands/test_other_trainers.py runs it.
OTHER_TRAINERS = ROOT / "docs" / "other-trainers.md"
EXAMPLES = [*sorted(ROOT.glob("examples/*.py")), *sorted(ROOT.glob("examples/papers/*.py"))]
EXAMPLES = [path for path in EXAMPLES if "def main(" in path.read_text()]
# These have slow tests of their own, in tests/language.
EXAMPLES = [path for path in EXAMPLES if path.stem not in ("language_model", "fine_tune")]
MODULES = [
    module.name
    for module in pkgutil.walk_packages(dj.__path__, "decentjax.")
    if ">>>" in Path(module.module_finder.find_spec(module.name).origin).read_text()
]
OUR_OWN = {"accumulate", "consensus_penalty", "drop_nonfinite", "metered", "rebase"}
OUR_OWN |= {"auto", "algorithm_names", "by_name", "rule"}


def public_things():
    """Each public function and class, by its shortest name."""
    found = {}
    rooms = [module.name for module in pkgutil.iter_modules(dj.__path__, "decentjax.")]
    rooms = [name for name in rooms if "._" not in name and name != "decentjax.cli"]
    for module in map(importlib.import_module, ["decentjax", *rooms]):
        for name in getattr(module, "__all__", ()):
            if callable(thing := getattr(module, name)):
                found.setdefault(thing, f"{module.__name__}.{name}")
    return {name: thing for thing, name in found.items()}


PUBLIC = public_things()


def each(name, paths):
    return pytest.mark.parametrize(name, paths, ids=lambda path: path.name)


def python_blocks(page):
    """Each block, moved down to its line in the page so that tracebacks point there."""
    text = page.read_text()
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    names = {"dj": dj, "jax": jax, "jnp": jax.numpy, "np": np, "optax": optax}
    # The estimators name their public module as their own, for their pickles.
    module = importlib.import_module(name.removesuffix("._estimators"))
    result = doctest.testmod(module, extraglobs=names)
    assert result.attempted and not result.failed


@pytest.mark.slow
@each("page", [page for page in PAGES if python_blocks(page) and page != OTHER_TRAINERS])
def test_code_blocks(page):
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        exec(compile(block, page, "exec"), namespace)


@each("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_api_page_has_every_module_with_names_of_its_own():
    shown = re.findall(r"^::: (.*)", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)
    assert set(shown) == {name.rpartition(".")[0] for name in PUBLIC}


def entries(doc, heading):
    """The names that a section of a docstring describes."""
    section = re.search(rf"^{heading}:\n(( +).*(\n .*)*)", doc, re.MULTILINE)
    return re.findall(rf"^{section[2]}\**(\w+): \S", section[1], re.MULTILINE) if section else []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_docstring_has_arguments_result_example_and_paper(name):
    thing = PUBLIC[name]
    doc, is_class = inspect.cleandoc(thing.__doc__), inspect.isclass(thing)
    described = entries(doc, "Args") + entries(doc, "Attributes")
    for base in thing.__mro__[1:] if is_class else ():
        described += entries(inspect.cleandoc(base.__doc__ or ""), "Attributes")
    if name == "decentjax.sklearn.DampedRegressor":
        described += entries(inspect.getdoc(PUBLIC["decentjax.sklearn.DampedClassifier"]), "Args")
    signature = inspect.signature((lambda: None) if thing is dj.StopTraining else thing)
    assert [p for p in signature.parameters if p not in described and p[0] != "_"] == []
    assert set(entries(doc, "Args")) <= set(signature.parameters)
    if not is_class and signature.return_annotation is not None:
        assert "\nReturns:\n" in doc
    assert "\n>>> " in doc or name.endswith(("State", "Result", ".Window"))
    # Each rule is from a paper unless it is listed here, and whatever is cited is linked.
    is_rule = thing.__module__.startswith("decentjax.transforms") and thing.__name__ not in OUR_OWN
    if is_rule or re.search(r'et al\.|arXiv|", (\w+ )?(19|20)\d\d', doc):
        assert re.search(r"https://arxiv\.org/abs/\d{4}\.\d{4,5}\b", doc)


@pytest.mark.slow
@each("example", EXAMPLES)
def test_examples(example):
    result = subprocess.run([sys.executable, example, "--short"], text=True, capture_output=True)
    if result.returncode and "dataset-fashion-mnist" in result.stderr:
        pytest.skip("needs Fashion-MNIST (Debian: dataset-fashion-mnist)")
    assert result.returncode == 0, result.stderr
    assert result.stdout and not re.search(r"\bnan\b", result.stdout)
