import io
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from headway.lab import LabError
from headway.lab.cli import parser
from headway.lab.papers.running import Replication
from headway.lab.zoo import datasets, workloads
from headway.lab.zoo.datasets import CIFAR_10, FASHION_MNIST, MNIST, SVHN, Source

TRAIN = "train-00000-of-00001.parquet"
SMALL = replace(FASHION_MNIST, sizes={"train": 30, "test": 30})


def write(folder, kind=SMALL, count=30, labels=None):
    """Random images of the set's shape and brightness, in the Hub's layout."""
    top = round(2 * 255 * kind.brightness)
    images = np.random.default_rng(0).integers(0, top, (count, *kind.shape), dtype=np.uint8)
    cells = []
    for pixels in images:
        Image.fromarray(pixels.transpose(1, 2, 0).squeeze()).save(png := io.BytesIO(), "PNG")
        cells.append({"bytes": png.getvalue(), "path": None})
    table = pa.table([cells, labels or [row % 10 for row in range(count)]], list(kind.columns))
    folder.mkdir(parents=True, exist_ok=True)
    for split in "train", "test":
        pq.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    return images


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", [FASHION_MNIST, CIFAR_10], ids=lambda kind: kind.title)
def test_pixels_arrive_exactly(tmp_path, kind, nested):
    expected = write(tmp_path / kind.folder if nested else tmp_path, kind)
    images, labels = Source(tmp_path, partial=True).load(kind, "train")
    assert np.array_equal(images, expected)
    assert labels.tolist() == [row % 10 for row in range(30)]


def test_shards_and_a_plain_binary_column_give_the_same_images(tmp_path):
    expected, table = write(tmp_path / "whole"), pq.read_table(tmp_path / "whole" / TRAIN)
    table = table.set_column(0, "image", pa.array([x["bytes"] for x in table[0].to_pylist()]))
    for index in range(3):
        pq.write_table(
            table.slice(10 * index, 10), tmp_path / f"train-0000{index}-of-00003.parquet"
        )
    assert np.array_equal(Source(tmp_path).load(SMALL, "train")[0], expected)
    (tmp_path / "train-00001-of-00003.parquet").unlink()
    with pytest.raises(LabError, match="lacks a shard"):
        Source(tmp_path, partial=True).load(SMALL, "train")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_text_that_is_not_utf_8_is_refused(tmp_path, encoding):
    text = "Antony and Cleopatra\n" * 200 + "café\n" * (encoding == "cp1252")
    (tmp_path / "tinyshakespeare.txt").write_text(text, encoding)
    with pytest.raises(LabError, match="not UTF-8"):
        Source(tmp_path, partial=True).shakespeare()


def test_images_are_decoded_once_and_a_damaged_cache_heals(tmp_path, monkeypatch):
    expected, decode, calls = write(tmp_path), datasets._decode, []
    monkeypatch.setattr(datasets, "_decode", lambda *args: calls.append(1) or decode(*args))
    for _ in range(2):
        Source(tmp_path).load(SMALL, "train")
    assert len(calls) == 1
    (cached,) = Path(os.environ["XDG_CACHE_HOME"]).rglob("*.npz")
    cached.write_bytes(cached.read_bytes()[:999])
    assert np.array_equal(Source(tmp_path).load(SMALL, "train")[0], expected)


def test_no_cache_folder_is_needed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null/nowhere")
    expected = write(tmp_path)
    assert np.array_equal(Source(tmp_path).load(SMALL, "train")[0], expected)


def truncate(folder):
    write(folder)
    (folder / TRAIN).write_bytes((folder / TRAIN).read_bytes()[:-100])


def garble(folder):
    pq.write_table(pa.table({"image": [{"bytes": b"no picture"}], "label": [0]}), folder / TRAIN)


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder: None, "Fashion-MNIST is missing"),
        (truncate, "is truncated"),
        (garble, "damaged image or label in row 0"),
        (
            lambda folder: write(folder, count=20),
            "20 of Fashion-MNIST's 30 train images; pass --partial",
        ),
        (lambda folder: write(folder, MNIST), "is not Fashion-MNIST's train set: its mean pixel"),
        (lambda folder: write(folder, CIFAR_10), "is not Fashion-MNIST: .* columns img, label"),
        (
            lambda folder: write(folder, replace(SMALL, shape=(3, 32, 32))),
            r"has shape \(3, 32, 32\)",
        ),
        (lambda folder: write(folder, labels=list(range(30))), "labels run from 0 to 29"),
    ],
)
def test_bad_data_is_named(tmp_path, prepare, message):
    prepare(tmp_path)
    with pytest.raises(LabError, match=message):
        Source(tmp_path).load(SMALL, "train")


def test_the_hub_is_asked_for_the_sets_own_file(tmp_path, monkeypatch):
    expected, asked = write(tmp_path), []

    def download(repo_id, filename, repo_type):
        asked.append((repo_id, filename, repo_type))
        if "test" in filename:
            raise ConnectionError
        return tmp_path / TRAIN

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert np.array_equal(Source().load(SMALL, "train")[0], expected)
    assert asked == [("zalando-datasets/fashion_mnist", f"fashion_mnist/{TRAIN}", "dataset")]
    with pytest.raises(LabError, match=r"cannot download Fashion-MNIST.*pass --data"):
        Source().load(SMALL, "test")


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize(
    ("name", "kind"),
    [("fashion-logreg", FASHION_MNIST), ("mnist-mlp", MNIST), ("cifar10-cnn", CIFAR_10)],
)
@pytest.mark.slow
def test_each_image_workload_runs_and_says_that_it_is_reduced(tmp_path, capsys, name, kind):
    write(tmp_path, kind)
    small = ["--optimizers=adam,sgd", "--trials=1", "--seeds=2", "--steps=2"]
    assert parser.main(["compare", name, "--data", str(tmp_path), "--partial", *small]) == 0
    assert f"{name} (reduced to 30 + 30 images)" in capsys.readouterr().out


def test_svhn_is_never_replaced_unasked(tmp_path):
    write(tmp_path / "plain_text", CIFAR_10)
    with pytest.raises(LabError, match="SVHN is missing"):
        Replication("adamt-mlp", "smoke", Source(tmp_path, partial=True))
    standing_in = Replication("adamt-mlp", "smoke", Source(tmp_path, partial=True, stand_in=True))
    assert "grey CIFAR-10 standing in for SVHN" in standing_in.workloads["plain"].name
    write(tmp_path / "cropped_digits", SVHN)
    real = Replication("adamt-mlp", "smoke", Source(tmp_path, partial=True)).workloads["plain"]
    assert next(iter(real.train))[0].shape == (27, 32, 32)


def test_shakespeare_reads_the_same_from_windows(tmp_path):
    text = "To be, or not to be\n" * 200
    (tmp_path / "tinyshakespeare.txt").write_text(text, "utf-8-sig", newline="\r\n")
    assert Source(tmp_path, partial=True).shakespeare() == (
        text,
        "(another text, of 4,000 characters)",
    )
    with pytest.raises(LabError, match="has 4,000 characters"):
        Source(tmp_path).shakespeare()


def test_the_digits_splits_do_not_overlap():
    workload = workloads.workload("digits")
    parts = [
        {tuple(row) for row in x.inputs.tolist()}
        for x in (workload.train, workload.validation, workload.test)
    ]
    assert len(set.union(*parts)) == sum(map(len, parts)) == 1797
