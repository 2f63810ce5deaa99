"""The engines give the tokenizer's own ids. Every comparison here also proves that an engine did the work."""

import dataclasses
import functools
import json
import multiprocessing
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import NAMES, load_tokenizer, paragraphs, plain_tokenizer
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from hfcollate import engines
from hfcollate.engines import other_patterns, parallel, patterns, pipeline, word_table
from hfcollate.tokenizer import TokenizerSnapshot

LANGUAGES = [
    "中文的句子没有空格，只有标点。日本語のテキストです。 한국어 문장도 있습니다.",
    "Съешь же ещё этих мягких французских булок, да выпей чаю. ΟΔΟΣ İstanbul Straße",
    "العَرَبِيَّة لغة جميلة، ١٢٣٤ हिन्दी क्षत्रिय भाषा ภาษาไทยน้ำ Tiếng Việt",
    "def f(x):\r\n\tif x>=1_000_000:\r\n        return {'a': x}  # it's DON'T we'LL\n\n\n",
]
FRAGMENTS = [
    *" \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u2028\u202f\u3000\u200b\u200d\ufeff\ufffd\x00\x04\x7f\xad",
    *"aesStTÅéßİſΣǅﬁ中あｶﾞ가\u1100\u1161\u11a8ㅏ019²٣Ⅷ.,!'’\"`#/<>[]▁Ġ©😀🇫🇷🏽\U000f0000\U00031350\U0001e4d0",
    *"\u0301\u0323\u0338\u0344\u094d\u0915\u093f\u0e33\u0600\u0d4e\u302e\U0001d165\ufe0f",
    *["  ", "    ", " " * 30, "\r\n", "\n\n", " the", "The", "ing", "##", "12345", "``", "> <", "x" * 101],
    *["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'Re", "'LL", "'ſ", "<unk>", "<0x41>", "<", "|>"],
]
EXTRA_TOKENS = [
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False, special=True),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("<right>er", normalized=False),
    AddedToken("t>", normalized=False),
    AddedToken("New York", normalized=True),
    AddedToken("of the", normalized=True),
    AddedToken("Café", normalized=True),
    AddedToken("中", normalized=False),
    AddedToken("!", normalized=True),
]


def copy_of(name):
    return tokenizers.Tokenizer.from_str(load_tokenizer(name).backend_tokenizer.to_str())


def changed(backend, tokens=(), **parts):
    for part, value in parts.items():
        setattr(backend, part, value)
    backend.add_tokens(list(tokens))
    return backend


def split_by(*regexes):
    splits = [pre_tokenizers.Split(Regex(regex), "isolated") for regex in regexes]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def training_text():
    """Odd text too, so that merges cross the places where words should end, and a wrong split shows."""
    return [*paragraphs()[:200], *LANGUAGES * 5, *odd_rows(1500, FRAGMENTS, seed=1)]


def odd_rows(count, fragments, seed=0):
    draw = random.Random(seed)
    common = [*fragments, *[" "] * 15, *"aet'1\n" * 3]
    return ["".join(draw.choices(common, k=draw.randrange(14))) for _ in range(count)]


@functools.cache
def trained(byte_level):
    backend = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        backend.normalizer = normalizers.Replace(" ", "▁")
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("▁*[^▁]+▁?(?=<)|▁*[^▁]+"), "isolated")
        options = {"limit_alphabet": 120}
    backend.train_from_iterator(training_text(), trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def byte_bpe(pre_tokenizer, whole_words=False, without="", **parts):
    vocabulary, merges = trained(byte_level=True)
    if whole_words:
        merges = merges[::2]  # so that merging alone doesn't reach every word
    kept = [token for token in vocabulary if not set(token) & set(without)]
    merges = [pair for pair in merges if not set("".join(pair)) & set(without)]
    model = models.BPE({token: index for index, token in enumerate(kept)}, merges, ignore_merges=whole_words)
    backend = changed(tokenizers.Tokenizer(model), pre_tokenizer=pre_tokenizer, **parts)
    backend.add_special_tokens(["<|end|>"])
    return backend


def sentencepiece_bpe(fallback_bytes=256, fuse_unk=True, **parts):
    vocabulary, merges = trained(byte_level=False)
    tokens = dict.fromkeys(["<unk>", *(f"<0x{byte:02X}>" for byte in range(fallback_bytes)), *vocabulary])
    ids = {token: index for index, token in enumerate(tokens)}
    model = models.BPE(ids, merges, unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=fallback_bytes > 0)
    backend = changed(tokenizers.Tokenizer(model), **parts)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    return backend


def metaspace(scheme):
    return pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def older_t5():
    backend = copy_of("t5")
    steps = [backend.normalizer, normalizers.Strip(left=False), normalizers.Replace(Regex(" {2,}"), "▁")]
    return changed(backend, normalizer=normalizers.Sequence(steps), pre_tokenizer=pre_tokenizers.Metaspace())


def many_normalizers():
    steps = [normalizers.Replace("``", '"'), normalizers.Nmt(), normalizers.NFKD(), normalizers.StripAccents()]
    steps += [normalizers.Lowercase(), normalizers.Strip(), normalizers.Replace("e", "EE"), normalizers.NFKC()]
    return changed(copy_of("t5"), EXTRA_TOKENS, normalizer=normalizers.Sequence(steps))


DIGITS = pre_tokenizers.Digits(individual_digits=True)
LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
VARIANTS = {
    "prefix space": lambda: byte_bpe(pre_tokenizers.ByteLevel(add_prefix_space=True), tokens=EXTRA_TOKENS),
    "digits": lambda: byte_bpe(pre_tokenizers.Sequence([DIGITS, pre_tokenizers.ByteLevel()])),
    "llama3": lambda: byte_bpe(split_by(patterns.LLAMA3), whole_words=True),
    "qwen": lambda: byte_bpe(split_by(patterns.QWEN), normalizer=normalizers.NFC(), tokens=EXTRA_TOKENS),
    "bert added": lambda: changed(copy_of("bert"), EXTRA_TOKENS),
    "bert cased": lambda: changed(copy_of("bert"), normalizer=normalizers.BertNormalizer(lowercase=False)),
    "older t5": older_t5,
    "many normalizers": many_normalizers,
    "llama2": lambda: sentencepiece_bpe(normalizer=LEGACY, tokens=EXTRA_TOKENS),
    "mistral": lambda: sentencepiece_bpe(pre_tokenizer=metaspace("first"), tokens=EXTRA_TOKENS),
    "gemma": lambda: sentencepiece_bpe(
        normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "some bytes": lambda: sentencepiece_bpe(0xE0, pre_tokenizer=metaspace("always")),
    "no bytes": lambda: sentencepiece_bpe(0, fuse_unk=False, pre_tokenizer=metaspace("never")),
}
FASTOKENS = {
    name: functools.partial(byte_bpe, split_by(*regexes), whole_words=name == "o200k", tokens=EXTRA_TOKENS)
    for name, regexes in other_patterns.PATTERNS.items()
} | {"lacks a byte": lambda: byte_bpe(split_by(*other_patterns.PATTERNS["tekken"]), without="Ą")}
ALL = [*NAMES, *VARIANTS, *FASTOKENS]
FAMILIES = ["gpt2", "llama3", "bert", "t5", "mistral"]


@functools.cache
def load(name):
    build = (VARIANTS | FASTOKENS).get(name)
    tok = PreTrainedTokenizerFast(tokenizer_object=build()) if build else load_tokenizer(name)
    return tok, TokenizerSnapshot.of(tok)


def own_ids(tok, rows, split=False):
    if not rows:
        return []
    try:
        return tok(rows, add_special_tokens=False, split_special_tokens=split, verbose=False)["input_ids"]
    finally:
        tok.backend_tokenizer.encode_special_tokens = False


def fast_ids(snapshot, texts, split=False):
    assert engines.engine_name(snapshot, split) != "tokenizers"
    with mock.patch.object(engines, "_ask_tokenizer", side_effect=AssertionError("no engine ran")):
        found = engines.encode(snapshot, texts, split)
    assert found.values.dtype == snapshot.id_dtype
    return found.tolist()


def assert_same(name, rows, split=False):
    tok, snapshot = load(name)
    found = fast_ids(snapshot, pa.array(rows, pa.string()), split)
    for row, ours, own in zip(rows, found, own_ids(tok, rows, split), strict=True):
        assert ours == own, ascii(row[:300])


@functools.cache
def fragments_for(name):
    added = [token.content for token in load(name)[0].added_tokens_decoder.values()]
    return [*FRAGMENTS, *added[:16], *added[-2:], "NEW YORK", "Cafe\u0301"]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_BYTES", 256)


@pytest.mark.parametrize("name", ALL)
class TestIdsAreTheTokenizersOwn:
    def test_on_real_text(self, name):
        assert engines.engine_name(load(name)[1]) == ("fastokens" if name in FASTOKENS else "word table")
        assert_same(name, ["", *paragraphs()[::8], "", "", *LANGUAGES, ""])

    @pytest.mark.parametrize("split", [False, True])
    def test_on_odd_text_with_typed_tokens(self, name, split):
        assert_same(name, odd_rows(1500, fragments_for(name)), split)

    @settings(max_examples=20)
    @given(data=st.data())
    def test_on_generated_unicode(self, name, data):
        row = st.lists(st.sampled_from(fragments_for(name)) | st.text(max_size=3), max_size=12).map("".join)
        assert_same(name, data.draw(st.lists(row, max_size=8)))

    def test_when_long_rows_are_cut(self, name, small_chunks):
        words = " ".join(paragraphs()[:20]).split()
        rows = odd_rows(1500, [*fragments_for(name), *(f" {word}" for word in words[:600]), *LANGUAGES])
        assert_same(name, ["short", "".join(rows[:300]), " ".join(words), "", "".join(rows[300:500])])


@pytest.mark.parametrize("name", ["bert-base-cased", "bert-base-multilingual-cased", "bert-base-chinese"])
def test_other_berts_get_their_own_ids(name):
    assert_same(f"google-bert/{name}", [*LANGUAGES, *paragraphs()[:20], *odd_rows(500, FRAGMENTS)])


@pytest.mark.parametrize("name", [*FAMILIES, "modernbert", "o200k"])
def test_a_long_row_is_worked_on_in_small_chunks(name, monkeypatch):
    monkeypatch.setattr(parallel, "CHUNK_BYTES", 4096)
    real = pipeline.Pipeline.encode
    with mock.patch.object(pipeline.Pipeline, "encode", autospec=True, side_effect=real) as spy:
        assert_same(name, ["\n\n".join(paragraphs()[:300])])
    assert max(len(call.args[1].text) for call in spy.call_args_list) < 3 * 4096


@pytest.mark.parametrize("name", FAMILIES)
def test_huge_words_get_their_own_ids(name):
    letters = "".join(random.Random(0).choices("etaoin", k=50_000))
    assert_same(name, [letters, "a" * 20_001, " " * 20_001, "中" * 5000, "e" + "\u0301\u0323" * 2000])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_full_table_starts_afresh(name, monkeypatch):
    monkeypatch.setattr(word_table, "SLOTS", 256)
    monkeypatch.setattr(word_table, "POOL_ITEMS", 512)
    engines.forget()
    with mock.patch.object(word_table.WordTable, "clear", autospec=True, side_effect=word_table.WordTable.clear) as spy:
        assert_same(name, [*paragraphs()[:50], *odd_rows(300, FRAGMENTS)])
    engines.forget()
    assert spy.call_count > 5


def test_words_that_differ_in_one_byte_are_told_apart(monkeypatch):
    monkeypatch.setattr(word_table, "SLOTS", 64)
    engines.forget()
    words = ["a" * at + "e" + "a" * (size - at) for size in range(34) for at in range(size + 1)]
    assert_same("gpt2", [*words, *("\0" * size for size in range(20))])
    engines.forget()


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string()])
@pytest.mark.parametrize("rows", [slice(3, 20), slice(5, 5), slice(30, 32)])
def test_slices_of_either_string_type_are_read_right(kind, rows):
    tok, snapshot = load("roberta")
    texts = [*paragraphs()[:30], "", ""]
    assert fast_ids(snapshot, pa.array(texts, kind)[rows]) == own_ids(tok, texts[rows])


def test_bytes_that_are_not_utf8_are_an_error():
    with pytest.raises(ValueError, match="UTF8"):
        fast_ids(load("gpt2")[1], pa.array([b"fine", b"cut \xf0", b"\x9f\x98\x80"]).view(pa.string()))


def with_model(**options):
    backend = byte_bpe(pre_tokenizers.ByteLevel())
    for name, value in options.items():
        setattr(backend.model, name, value)
    return backend


UNPROVED = {
    "dropout": lambda: with_model(dropout=1.0),
    "suffix": lambda: with_model(end_of_word_suffix="s"),
    "pattern": lambda: byte_bpe(split_by(r"\w+")),
    "no split": lambda: byte_bpe(split_by()),
    "normalizer": lambda: byte_bpe(pre_tokenizers.ByteLevel(), normalizer=normalizers.Replace(Regex("e.t"), "")),
    "single word": lambda: byte_bpe(pre_tokenizers.ByteLevel(), tokens=[AddedToken("he", single_word=True)]),
    "first": lambda: sentencepiece_bpe(normalizer=normalizers.Strip(), pre_tokenizer=metaspace("first")),
    "word level": lambda: plain_tokenizer().backend_tokenizer,
}


@pytest.mark.parametrize("name", UNPROVED)
def test_what_is_not_proved_goes_to_the_tokenizer(name, monkeypatch):
    monkeypatch.setattr(engines, "_ORACLE_BYTES", 1000)
    tok = PreTrainedTokenizerFast(tokenizer_object=UNPROVED[name]())
    snapshot, rows = TokenizerSnapshot.of(tok), ["", *paragraphs()[:20], ""]
    assert engines.engine_name(snapshot) == "tokenizers"
    assert engines.encode(snapshot, pa.array(rows)).tolist() == own_ids(tok, rows)


def test_an_id_that_does_not_fit_its_type_is_an_error():
    snapshot = dataclasses.replace(load("google-bert/bert-base-multilingual-cased")[1], size=100)
    engines.engine_name(snapshot)
    with pytest.raises(ValueError, match=r"too large|out of bounds"):
        engines.encode(snapshot, pa.array(["".join(LANGUAGES)]))


def test_an_engine_loads_once_enough_text_has_come():
    engines.forget()
    snapshot, texts = load("llama3")[1], pa.array(paragraphs()[:100])
    with mock.patch.object(engines, "_load", wraps=engines._load) as spy:
        first = engines.encode(snapshot, texts).tolist()
        assert spy.call_count == 0
        for _ in range(engines.REPAYING_BYTES["word table"] // texts.nbytes + 3):
            assert engines.encode(snapshot, texts).tolist() == first
        assert spy.call_count == 1


def test_only_a_few_engines_are_kept():
    for name in ALL[-8:]:
        engines.engine_name(load(name)[1])
    assert len(engines._entries) == engines.MAX_ENGINES


def test_threads_can_share_an_engine(small_chunks):
    engines.forget()
    tok, snapshot = load("bert")
    batches = [odd_rows(300, FRAGMENTS, seed) for seed in range(8)]
    assert engines.engine_name(snapshot) == "word table"
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda rows: engines.encode(snapshot, pa.array(rows)).tolist(), batches))
    assert found == [own_ids(tok, rows) for rows in batches]


def test_tokenizers_parallelism_false_means_one_thread(monkeypatch, small_chunks):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    with mock.patch.object(threading.Thread, "start", side_effect=AssertionError("a thread started")):
        assert_same("gpt2", paragraphs()[:20])


def ids_in_a_child(snapshot, rows):
    return engines.engine_name(snapshot), engines.encode(snapshot, pa.array(rows)).values


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(("method", "name"), [("fork", "gpt2"), ("fork", "o200k"), ("spawn", "llama3")])
def test_children_can_tokenize_after_their_parent(method, name):
    tok, snapshot = load(name)
    rows = [f"{number} {text}" for number in range(2) for text in paragraphs()]
    fast_ids(snapshot, pa.array(rows))
    rows = [f"Anew: {text}" for text in rows]
    with multiprocessing.get_context(method).Pool(1) as pool:
        engine, found = pool.apply_async(ids_in_a_child, (snapshot, rows)).get(timeout=120)
    assert engine == engines.engine_name(snapshot)
    assert np.array_equal(found, np.concatenate(own_ids(tok, rows)))
