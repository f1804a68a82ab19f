import hashlib
import zipfile

import pytest

from models import catalogue

CONTENT = b"a model"
ENTRY = catalogue.Entry(
    "toy", "MIT", "us", "toy==1", "toy.tflite", hashlib.sha256(CONTENT).hexdigest()
)


@pytest.fixture
def served(monkeypatch):
    """The contents that successive downloads will bring."""
    contents = []

    def download(requirement, folder):
        with zipfile.ZipFile(folder / "toy.whl", "w") as wheel:
            wheel.writestr(ENTRY.member, contents.pop(0))
        return folder / "toy.whl"

    monkeypatch.setattr(catalogue, "download_wheel", download)
    return contents


def test_a_model_is_downloaded_only_if_absent_or_damaged(served, tmp_path):
    served += [CONTENT, CONTENT]
    (path,) = catalogue.fetch([ENTRY], tmp_path)
    catalogue.fetch([ENTRY], tmp_path)
    assert len(served) == 1
    path.write_bytes(b"damaged")
    catalogue.fetch([ENTRY], tmp_path)
    assert path.read_bytes() == CONTENT


def test_a_wrong_hash_leaves_nothing_behind(served, tmp_path):
    served.append(b"something else")
    with pytest.raises(catalogue.FetchError, match="hash"):
        catalogue.fetch([ENTRY], tmp_path)
    assert not list(tmp_path.iterdir())


def test_every_entry_has_a_licence_and_a_hash():
    entries = catalogue.entries()
    assert len({entry.name for entry in entries}) == len(entries) >= 12
    assert all(entry.licence and len(entry.sha256) == 64 for entry in entries)
