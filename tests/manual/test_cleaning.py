"""The example of cleaning a data set runs, and does what it says."""

from pathlib import Path

import pytest
import torch

from softtarget_ext import SoftTargetWarning
from tests.support.docs import run_page
from tests.support.libraries import needs

pytestmark = pytest.mark.filterwarnings("error::softtarget_ext.SoftTargetWarning")

CLEANING = "examples/cleaning.py"
VERDICT = "A verdict and a count from cleanlab"
FOLLOWING = "Following an ImageFolder that changed"


@pytest.fixture
def trained():
    needs("torchvision")
    names = run_page(CLEANING, headings=["Set-up"])
    with names["scratch"]:
        yield names


def files_of(dataset):
    return [Path(path) for path, _ in dataset.samples]


def misplaced(dataset):
    return {file for file in files_of(dataset) if not file.name.startswith(file.parent.name)}


def test_the_misplaced_files_rank_first(trained):
    names = run_page(CLEANING, trained, headings=["When to rank"])
    assert set(map(Path, names["most_suspect"])) == misplaced(trained["train_set"])


def test_cleanlab_counts_the_misplaced_files_and_the_recipe_moves_them(trained):
    needs("cleanlab")
    names = run_page(CLEANING, trained, headings=[VERDICT, FOLLOWING, "Resuming"])
    assert names["count"] == len(names["corrections"]) == len(misplaced(trained["train_set"])) == 12
    assert not misplaced(names["train_set"])


def test_each_row_follows_its_file(trained):
    old, files = trained["criterion"], files_of(trained["train_set"])
    before = dict(zip(files, old.ema.clone(), strict=True))
    names = trained | {"corrections": {0: 2}, "train": lambda *_, **__: None}
    names = run_page(CLEANING, names, headings=[FOLLOWING])
    files[50].unlink()
    for name in ("a.png", "z.png"):
        files[60].with_name(name).write_bytes(files[60].read_bytes())
    names = run_page(CLEANING, names, headings=["Resuming"])

    criterion, now = names["criterion"], files_of(names["train_set"])
    assert criterion.visits.tolist() == [9 * (file in before) for file in now]
    assert (len(now), int((criterion.visits == 0).sum())) == (121, 3)
    expected = torch.stack([before.get(file, torch.zeros(3)) for file in now])
    assert torch.equal(criterion.ema, expected)
    trained["train"](criterion, names["train_set"], epochs=1)


def test_only_the_relabelled_samples_start_anew(trained):
    names = run_page(CLEANING, trained, headings=["Relabelling in place"])
    assert [names["train_set"][sample][1] for sample in (0, 50)] == [1, 2]
    assert names["criterion"].visits.tolist() == [1 if n in (0, 50) else 10 for n in range(120)]


def test_without_reindex_a_moved_file_gives_a_warning(trained):
    file = files_of(trained["train_set"])[0]
    file.rename(trained["root"] / "red" / file.name)
    moved = trained["ImageFolder"](trained["root"], trained["ToTensor"]())
    with pytest.warns(SoftTargetWarning, match=r"(?s)had label.*reindex"):
        trained["train"](trained["criterion"], moved, epochs=1)


def test_the_script_runs_from_top_to_bottom(capsys):
    needs("torchvision")
    needs("cleanlab")
    assert not run_page(CLEANING)["root"].exists()
    assert "cleanlab counts 12 wrong labels" in capsys.readouterr().out
