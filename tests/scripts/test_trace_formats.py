"""Traces in the formats that people have, and files that only look whole."""

import json

import pytest

from dsa_indexer.scripts.cli import main
from dsa_indexer.scripts.support.traces import TraceLayout, read_trace

LENGTHS = [(500, 3), (26, 2)]


def lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def response(prompt, output):
    return {
        "id": "a",
        "choices": [],
        "usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": 9},
    }


FORMATS = {
    "BurstGPT": "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,500,3,503,Conversation log\n45,GPT-4,26,2,28,API log\n",
    "vllm bench serve": json.dumps({"total_input_tokens": 526, "input_lens": [500, 26], "output_lens": [3, 2]}),
    "chat completions": lines(*(response(*each) for each in LENGTHS)),
    "a batch's results": lines(*({"response": {"body": response(*each)}, "error": None} for each in LENGTHS)),
    "responses": json.dumps([{"usage": {"input_tokens": a, "output_tokens": b}} for a, b in LENGTHS], indent=1),
    "Azure's names in JSON": lines(*({"ContextTokens": a, "GeneratedTokens": b} for a, b in LENGTHS)),
    "Mooncake's names in a table": "input_length\toutput_length\n500\t3\n26\t2\n",
    "vLLM's names": "prompt_len;output_len\n500;3\n26;2\n",
    "a row of totals": "name,input_length,output_length\na,500,3\nb,26,2\nTotal,526,5\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **layout):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace", TraceLayout(**layout))

    return read


def lengths(trace):
    return [request[:2] for request in trace.requests]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_requests(read, name, encoding):
    assert lengths(read(FORMATS[name], encoding)) == LENGTHS


def test_other_columns_are_named(read):
    table = "a,b\n500,3\n26,2\n"
    assert lengths(read(table, prompt_column="a", output_column="b")) == LENGTHS
    with pytest.raises(ValueError, match="--prompt-column"):
        read(table)


def test_requests_with_no_prompt_are_skipped_and_counted(read):
    trace = read(FORMATS["BurstGPT"] + "50,GPT-4,0,0,0,API log\n")
    assert (lengths(trace), trace.no_prompt) == (LENGTHS, 1)


def test_hash_ids_may_have_any_block_size(read, tmp_path, capsys):
    request = {"input_length": 500, "output_length": 1, "hash_ids": list(range(32))}
    assert read(lines(request, request)).hash_block_size == 16
    arguments = ["replay", "--trace", str(tmp_path / "trace"), "--device", "cpu", "--max-num-seqs", "1", "--json"]
    assert main(arguments) == 0
    assert json.loads(capsys.readouterr().out)["requests"]["replayed"] == 2


def test_text_alone_is_told_what_is_needed(read):
    with pytest.raises(ValueError, match="tokenizer"):
        read(json.dumps([{"id": "a", "conversations": [{"from": "human", "value": "Hello"}]}]))


@pytest.mark.parametrize(
    "text",
    [
        FORMATS["chat completions"][:-20],
        FORMATS["responses"].rstrip("]\n"),
        FORMATS["vllm bench serve"][:-3],
        FORMATS["BurstGPT"][: FORMATS["BurstGPT"].rindex(",2")],
        'input_length,output_length,note\n500,3,"unfinished',
    ],
)
def test_a_file_that_is_cut_short_is_an_error(read, text):
    with pytest.raises(ValueError, match="cut short"):
        read(text)
