"""The manual's examples run and its links hold. Recipes and stacks have tests of their own."""

import re

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support.docs import ROOT, python_blocks, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", ["docs/api.md", "docs/rule.md", "docs/sampled-table.md"])
def test_a_page_runs(page):
    run_page(page)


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
