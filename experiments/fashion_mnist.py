"""Loads Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence) from its four IDX files."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # where Debian's dataset-fashion-mnist puts them
Split = tuple[np.ndarray, np.ndarray]


def load(folder: Path | str = FOLDER) -> tuple[Split, Split]:
    """The 60,000 training and 10,000 test rows, each as (784 float32 pixels from 0 to 1, int32 labels)."""
    return _split(Path(folder), "train"), _split(Path(folder), "t10k")


def _split(folder: Path, name: str) -> Split:
    images, labels = _read(folder / f"{name}-images-idx3-ubyte.gz"), _read(folder / f"{name}-labels-idx1-ubyte.gz")
    return images.reshape(len(labels), -1) / np.float32(255), labels.astype(np.int32)


def _read(path: Path) -> np.ndarray:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Install dataset-fashion-mnist, or name the folder that holds it.")
    content = gzip.decompress(path.read_bytes())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes.")
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)
