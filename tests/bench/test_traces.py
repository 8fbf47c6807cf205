import gzip

import pytest

from kvferry.bench import traces
from kvferry.bench.traces import Record, TraceError, read_trace

LINE = '{"timestamp": 5, "input_length": 600, "output_length": 3, "hash_ids": [1, 2]}'
RECORD = Record(timestamp=5, input_length=600, output_length=3, hash_ids=[1, 2])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jsonl", f"\n{LINE}\n \n\n{LINE}".encode()),
        ("t.jsonl", f"{LINE}\r\n{LINE}\r\n".encode("utf-8-sig")),
        ("t.jsonl", f'{LINE[:-1]}, "user": "Zoë"}}\n{LINE}\n'.encode("latin-1")),
        ("T.JSONL.GZ", gzip.compress(f"{LINE}\r\n{LINE}".encode("utf-8-sig"))),
    ],
)
def test_reads_traces_as_people_save_them(tmp_path, name, data):
    (path := tmp_path / name).write_bytes(data)
    assert list(read_trace(path)) == [RECORD, RECORD]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (LINE[:30], "not a JSON object"),
        ("[1]", "not a JSON object"),
        (LINE.replace("hash_ids", "ids"), "hash_ids: Field required"),
        (LINE.replace("600", "-1"), "input_length"),
        (LINE.replace("5", "NaN"), "timestamp"),
        (LINE.replace("600", "32"), "block_tokens"),
        (LINE.replace("[1, 2]", "[1, 1]"), "repeats an id"),
        (LINE + " " * 200, "longer than"),
    ],
)
def test_names_the_bad_line(tmp_path, monkeypatch, line, reason):
    monkeypatch.setattr(traces, "MAX_LINE_CHARS", 200)
    (path := tmp_path / "t.jsonl").write_text(f"{LINE}\n\n{line}\n")
    with pytest.raises(TraceError, match=f"line 3: .*{reason}"):
        list(read_trace(path))


@pytest.mark.parametrize("data", [None, LINE.encode(), gzip.compress(LINE.encode())[:-12]])
def test_a_missing_or_damaged_file(tmp_path, data):
    path = tmp_path / "t.gz"
    if data:
        path.write_bytes(data)
    with pytest.raises(TraceError, match="Cannot read"):
        list(read_trace(path))
