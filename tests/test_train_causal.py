import gzip

import common
import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import load_tokenizer, paragraphs, run_example
from tiny_models import tiny_model

import hfcollate as hc


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_the_example_trains_with_a_falling_loss(capsys):
    _, losses = run_example("train_causal", "--steps", 12, "--length", 32)
    assert losses[-1] < losses[0] - 1
    assert "tokens a second" in capsys.readouterr().out


def test_it_takes_the_users_file_and_model(tmp_path):
    tok = load_tokenizer("smollm2")
    tiny_model("llama", vocab_size=len(tok)).save_pretrained(tmp_path / "model")
    tok.save_pretrained(tmp_path / "model")
    pq.write_table(pa.table({"body": paragraphs()[:9]}), tmp_path / "rows.parquet")
    arguments = "--data", tmp_path / "rows.parquet", "--column", "body", "--model", tmp_path / "model"
    trainer, _ = run_example("train_causal", *arguments, "--steps", 1, "--length", 16)
    assert trainer.model.config.model_type == "llama"
    assert sum(map(len, trainer.train_dataset["input_ids"])) == sum(map(len, tok(paragraphs()[:9]).input_ids)) + 9


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("bom.txt", "\ufeffoak", ["oak"]),
        ("crlf.txt", "oak\r\n\r\nelm\r\n", ["oak", "elm"]),
        ("nulls.csv", "\ufefftext,id\r\nNA,1\r\nnull,2\r\n,3\r\n", ["NA", "null"]),
        ("numbers.csv", "text\n007\n1.50\n", ["007", "1.50"]),
        ("tabs.TSV", 'id\ttext\n1\t"oak, elm\n2\tash"\n', ['"oak, elm', 'ash"']),
        ("rows.jsonl", '\ufeff{"text": "oak"}\r\n{"text": null}\r\n', ["oak"]),
    ],
)
def test_files_as_people_save_them_keep_their_text(tmp_path, name, content, documents):
    tok = load_tokenizer("gpt2")
    (tmp_path / name).write_bytes(content.encode())
    rows = hc.apply(common.load_file(tmp_path / name), hc.Tokenize(tok), hc.Window(tok, 8))
    assert rows["input_ids"] == tok(documents).input_ids


def test_a_compressed_file_is_read_as_what_it_holds(tmp_path):
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress(b'{"text": "oak"}\n'))
    assert common.load_file(tmp_path / "rows.jsonl.gz")[:] == {"text": ["oak"]}


def test_a_csv_with_unquoted_commas_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("text\noak, elm\n")
    with pytest.raises(SystemExit, match="double quotes"):
        common.load_file(tmp_path / "rows.csv")
