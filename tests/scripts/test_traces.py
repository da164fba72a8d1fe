import gzip
import json

import pytest

from dsa_indexer.scripts.support import traces
from dsa_indexer.scripts.support.traces import Request

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-01-02 10:00:00.5,1374,44\n2024-01-02 10:00:01.5,9,0\n"
AZURE_REQUESTS = [Request(1374, 44), Request(9, 0)]
RECORDS = [
    {"timestamp": 0, "input_length": 1030, "output_length": 7, "hash_ids": [0, 1, 2]},
    {"timestamp": 5, "input_length": 512, "output_length": 1, "hash_ids": [0]},
]
MOONCAKE = "".join(json.dumps(record) + "\n" for record in RECORDS)
MOONCAKE_REQUESTS = [Request(1030, 7, (0, 1, 2)), Request(512, 1, (0,))]

SAVED_AS = {
    "clean": lambda text: text.encode(),
    "utf-8 mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16 big-endian unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.strip().encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n") + "\n\n").encode(),
    "upper case": lambda text: text.upper().encode(),
}


def read_trace(path):
    return traces.read_trace(path).requests


@pytest.fixture
def read(tmp_path):
    def read(contents):
        path = tmp_path / "trace.txt"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return read_trace(path)

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_saving_changes_nothing(read, form):
    assert read(SAVED_AS[form](AZURE)) == AZURE_REQUESTS
    assert read(SAVED_AS[form](MOONCAKE)) == MOONCAKE_REQUESTS


@pytest.mark.parametrize(
    "contents",
    [
        AZURE.replace(",", ";"),
        "sep=;\n" + AZURE.replace(",", ";"),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", " , "),
        AZURE.replace("\n", ",,\n") + ",,,,\n",
        ('Requêtes, "janvier\n,,\n' + AZURE).encode("cp1252"),
        "generated tokens,note,context_tokens\n44,x,1374\n0,,9\n",
        '"ContextTokens","GeneratedTokens"\n"1374","44"\n"9","0"\n',
        "ContextTokens;GeneratedTokens\n1374,0;44,00\n9.0;0\n",
        'ContextTokens,GeneratedTokens,note\n1374,44,"two\nlines"\n9,0\n',
        f"{HEADER}1,1374,44\n{HEADER}2,9,0\n",
    ],
)
def test_tables_as_spreadsheets_write_them(read, contents):
    assert read(contents) == AZURE_REQUESTS


@pytest.mark.parametrize(
    "contents",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=1, sort_keys=True) for record in RECORDS),
        MOONCAKE.replace("1030", '"1030"').replace("512", "512.0").replace("[0]", '["0"]'),
    ],
)
def test_json_as_other_programs_write_it(read, contents):
    assert read(contents) == MOONCAKE_REQUESTS


@pytest.mark.parametrize(("field", "hash_ids"), [("", ()), (', "hash_ids": null', ()), (', "hash_ids": [4]', (4,))])
def test_hash_ids_may_be_absent_or_leave_out_an_unfinished_block(read, field, hash_ids):
    assert read(f'{{"input_length": 600, "output_length": 2{field}}}') == [Request(600, 2, hash_ids)]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "holds no requests"),
        (HEADER, "holds no requests"),
        (gzip.compress(AZURE.encode(), mtime=0), "gzip"),
        ("\nprompt,output\n1,2\n", "line 2: a trace needs the prompt's length"),
        ("ContextTokens,GeneratedTokens,ContextTokens\n1,2,3\n", "line 2: .* keep one of them"),
        ("title\n" + AZURE + "3,many,1\n", "line 5: ContextTokens .* 'many'"),
        (AZURE + "3,5,-1\n", "line 4: GeneratedTokens .* '-1'"),
        (AZURE + "3,5\n", "line 4: the row is cut short"),
        (AZURE + "3,1.000,1\n", "line 4: ContextTokens .* plain digits, got '1.000'"),
        (AZURE + "3,1,374,44\n", "line 4: the header has 3 columns, got 4"),
        (AZURE + "later,7,44\n", "line 4: TIMESTAMP must be a time, got 'later'"),
        (AZURE + '3,"5,1\n4,5,1\n', "line 4: not valid CSV"),
        (MOONCAKE + MOONCAKE[:40], "line 3: not valid JSON"),
        ("my trace\n" + MOONCAKE, "line 1: not valid JSON"),
        (MOONCAKE + "\n7\n", "line 4: a request must be a JSON object"),
        (MOONCAKE + '{"input_length": 5}', "line 3: a trace needs the output's length"),
        (MOONCAKE.replace("1030", "1030.5"), "line 1: input_length .* 1030.5"),
        (MOONCAKE.replace("512", "true"), "line 2: input_length .* True"),
        (MOONCAKE.replace("[0]", "[0, 1, 2]"), "line 2: hash_ids .* got 3 for 512 tokens"),
        (MOONCAKE.replace("[0]", "0"), "line 2: hash_ids must be a list"),
        (MOONCAKE.replace("[0]", "[null]"), "line 2: each of hash_ids"),
    ],
)
def test_a_fault_names_file_line_and_cause(read, contents, message):
    with pytest.raises(ValueError, match=f"trace.txt.*{message}"):
        read(contents)


def test_the_size_limit(read, monkeypatch):
    monkeypatch.setattr(traces.reader, "MAX_TRACE_BYTES", len(AZURE))
    assert read(AZURE) == AZURE_REQUESTS
    with pytest.raises(ValueError, match="exceeds a trace's limit"):
        read(AZURE + "\n")
