"""The manual's examples run, its links hold, and the messages that it quotes exist."""

import ast
import importlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from softtarget_ext import SoftTargetLoss
from tests.support.docs import ROOT, python_blocks, run_page

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted((ROOT / "benchmarks").rglob("README.md"))]
CLASSIFIERS, LANGUAGE_MODELS = "docs/classifiers.md", "docs/language-models.md"


def test_the_classifier_resumes_with_its_table():
    headings = ["A training loop", "Sample numbers", "Saving and resuming"]
    names = run_page(CLASSIFIERS, headings=headings)
    assert names["resumed"].visits.tolist() == [5] * 100
    assert torch.equal(names["resumed"].ema, names["criterion"].ema)


def test_mixup_records_only_the_refreshes_and_the_ranking_covers_every_sample():
    names = run_page(CLASSIFIERS)
    criterion = names["criterion"]
    assert (criterion.visits == criterion.burn_in + 2).all()
    assert sorted(names["ranking"].index.tolist()) == list(range(100))


def test_random_windows_visit_each_place_once_in_a_batch_and_keep_its_label():
    names, batches = run_page(LANGUAGE_MODELS, headings=["In a plain loop"]), []

    def spy(criterion, index):
        batches.append(index)
        names["step"](criterion, index)

    given = names | {"step": spy}
    criterion = run_page(LANGUAGE_MODELS, given, headings=["Random windows"])["criterion"]
    assert any(len(index.unique()) < index.numel() for index in batches)  # windows overlap
    visits = torch.cat([index.unique() for index in batches]).bincount(minlength=2048)
    assert criterion.visits.tolist() == visits.tolist()
    (places,) = torch.where(visits > criterion.burn_in)
    assert len(places) > 1024
    assert (criterion.state_dict()["_labels"][places] == names["tokens"][places + 1]).all()


def test_a_batchified_stream_visits_all_but_the_end_of_each_stream():
    names = run_page(LANGUAGE_MODELS, headings=["In a plain loop", "A batchified stream"])
    assert names["criterion"].visits.view(8, -1).tolist() == [[3] * 255 + [0]] * 8


def test_padded_documents_number_their_labelled_tokens():
    names = run_page(LANGUAGE_MODELS, {"torch": torch}, headings=["Padded documents"])
    assert [numbers.tolist() for numbers in names["numbers"]] == [[0, 1, 2], [0, 3, 4]]
    assert names["offset"] == 5


def test_the_metrics_come_in_the_order_listed():
    names = run_page("docs/api.md")
    logits, labels = names["logits"], names["labels"]
    expected = {
        "cross_entropy": F.cross_entropy(logits, labels),
        "accuracy": (logits.argmax(1) == labels).float().mean(),
        "entropy": F.cross_entropy(logits, logits.softmax(1)),
        "soft_share": 1,
    }
    for name, value in expected.items():
        assert names[name] == pytest.approx(float(value), rel=1e-5), name


def test_the_api_page_has_every_public_name():
    modules = ["softtarget_ext", "softtarget_ext.functional", "softtarget_ext.diagnostics"]
    names = [name for module in modules for name in importlib.import_module(module).__all__]
    names += [name for name in vars(SoftTargetLoss) if not hasattr(torch.nn.Module, name)]
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text("utf-8")))
    assert [name for name in names if name not in words and not name.startswith("_")] == []


def strings_in_the_source():
    """With adjacent literals joined, and without docstrings. A CUDA header counts as one."""
    for file in (ROOT / "softtarget_ext").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = {node for node in nodes if isinstance(node, ast.Constant)} - docstrings
        yield from (node.value for node in constants if isinstance(node.value, str))
    yield from (file.read_text("utf-8") for file in (ROOT / "csrc/cuda").glob("*.cuh"))


def test_each_quoted_message_is_in_the_source():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    cells = re.findall(r"^\| (?!Message)(.+?) \|", page, re.MULTILINE)
    quoted = [re.findall(r"`([^`]+)`", cell) for cell in cells]
    assert quoted
    assert all(quoted)
    source = "\0".join(strings_in_the_source())
    assert [text for texts in quoted for text in texts if text not in source] == []


def test_the_examples_that_the_manual_names_exist():
    text = "".join(page.read_text("utf-8") for page in MANUAL)
    table = (ROOT / CLASSIFIERS).read_text("utf-8").split("## Examples")[1]
    names = re.findall(r"examples/(\w+\.py)", text) + re.findall(r"`([a-z]\w+\.py)`", table)
    assert names
    assert [name for name in names if not (ROOT / "examples" / name).exists()] == []


def test_the_readme_loop_visits_each_sample_once_an_epoch():
    train_set = TensorDataset(torch.randn(40, 5), torch.randint(10, (40,)))
    model = torch.nn.Linear(5, 10)
    given = {
        "train_set": train_set,
        "train_loader": DataLoader(train_set, batch_size=16, shuffle=True),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
    }
    python_blocks("README.md")[0].run(given)
    assert (given["criterion"].visits == 1).all()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
