"""Text of many kinds and any size, for the benchmark matrix."""

import functools
import itertools
import json
import re
import sysconfig
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer

SCRIPTS = {"Chinese": "\u4e00-\u9fff", "Russian": "а-яё", "Arabic": "\u0621-\u064a"}


def up_to(size, texts):
    found = []
    for text in texts:
        found.append(text)
        size -= len(text.encode())
        if size <= 0:
            break
    return found


def prose(corpus, size):
    """The corpus, repeated if it is too small."""
    return up_to(size, itertools.cycle(pq.read_table(corpus)["text"].to_pylist()))


def source_code(size):
    """The installed packages' own files."""
    files = sorted(Path(sysconfig.get_paths()["purelib"]).glob("**/*.py"))
    order = np.random.default_rng(0).permutation(len(files))
    return up_to(size, itertools.cycle(files[place].read_text("utf-8", "replace") for place in order))


def five_words(corpus, size):
    words = " ".join(prose(corpus, size)).split()
    return [" ".join(words[start : start + 5]) for start in range(0, len(words), 5)]


@functools.cache
def _pieces():
    tok = AutoTokenizer.from_pretrained("FacebookAI/xlm-roberta-base")
    return json.loads(tok.backend_tokenizer.to_str())["model"]["vocab"]


def generated(language, size):
    """Paragraphs from 300,000 made-up words with Zipf's frequencies. Words are XLM-R's pieces in that script."""
    random = np.random.default_rng(0)
    pieces = [piece.lstrip("▁") for piece, _ in _pieces() if re.fullmatch(f"▁?[{SCRIPTS[language]}]+", piece)]
    picks = random.integers(len(pieces), size=(300_000 - len(pieces), 2)).tolist()
    lexicon = pieces + [pieces[first] + pieces[second][:3] for first, second in picks]
    space, comma, stop = ("", "，", "。") if language == "Chinese" else (" ", ",", ".")
    spellings = np.array([word + mark + space for mark in ("", comma, stop) for word in lexicon], object)
    weights = np.cumsum(1 / np.arange(3, len(lexicon) + 3))

    def paragraphs():
        while True:
            words = np.searchsorted(weights, random.random((1000, 60)) * weights[-1])
            marks = random.choice(3, words.shape, p=[0.87, 0.07, 0.06])
            yield from map("".join, spellings[words + marks * len(lexicon)].tolist())

    return up_to(size, paragraphs())


def twenty_columns(rows):
    numbers = np.arange(rows)
    kinds = [pa.array(numbers), pa.array(numbers / 2), pa.array(numbers).cast(pa.string()), pa.array(numbers % 2 == 0)]
    return {f"column_{index}": kinds[index % len(kinds)] for index in range(20)}
