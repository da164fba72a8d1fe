"""Bucket files and size flags, as people really write them."""

import argparse
import errno
import os
import subprocess
import sys

import pytest

from dsa_indexer.scripts.support.sizes import size
from dsa_indexer.warmup.server_buckets import BucketSet, read_bucket_file, write_bucket_file

CLEAN = "# prompts\n(1, 128, 0)\n(1, 128, 4)\n(2, 1, 16)\n"
BUCKETS = BucketSet([(1, 128, 0), (1, 128, 4)], [(2, 1, 16)], ["a note\nof two lines, café"])
VARIANTS = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "latin-1 comment": ("# café\n" + CLEAN).encode("latin-1"),
    "semicolons": CLEAN.replace(",", ";").encode(),
    "tabs without brackets": b"1\t128\t0\n1\t128\t4\n2\t1\t16",
    "empty cells": b";;\n1;128;0;;\n,,\n1,128,4,,\n2;1;16\n",
    "blank lines and comments": b"\n  (2, 1, 16),  # decode\n\n\t(1, 128, 4)\n(1,128,0)\n(1, 128, 4)\n",
    "lists and ranges": b"([1], 128, range(0, 5, 4))\n(2, 1, [16])\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_read_alike(name, tmp_path):
    (tmp_path / "file").write_bytes(VARIANTS[name])
    assert read_bucket_file(tmp_path / "file") == BUCKETS


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("My buckets", "expected .batch, query, blocks."),
        ("batch,query,blocks", "batch must be a whole number"),
        ("(1, 128k, 0)", "in plain digits"),
        ("(1, 8,192, 0)", "expected .batch, query, blocks."),
        ("(1, 128, 6", "expected .batch, query, blocks."),
        ("(1, 1.024, 0)", "query must be a whole number"),
        ("(0, 128, 0)", "batch must be at least 1"),
        ("(1, 128, -1)", "blocks must be at least 0"),
        ("(1, 128, list(range(0, 4)))", "blocks must be a whole number"),
        ("(1, 128, range(4, 0))", "blocks must have at least one value"),
        ("(1, 128, range(0, 4, 0))", "must not be zero"),
        ("(1, 128, range(0, 99999999))", "at most 10000 values"),
        ("(range(1, 9999), range(1, 9999), 0)", "at most 200000 buckets"),
        ("# dsa-indexer buckets, format 2", "this release reads format 1"),
    ],
)
def test_faults_name_their_line(line, cause, tmp_path):
    (tmp_path / "file").write_text(f"(1, 128, 0)\n\n{line}\n")
    with pytest.raises(ValueError, match=f"file, line 3: .*{cause}"):
        read_bucket_file(tmp_path / "file")


def test_a_file_of_comments_is_refused(tmp_path):
    (tmp_path / "file").write_text("# nothing\n")
    with pytest.raises(ValueError, match="holds no buckets"):
        read_bucket_file(tmp_path / "file")


def test_written_files_are_plain_and_read_back(tmp_path):
    (tmp_path / "link").symlink_to("file")
    write_bucket_file(tmp_path / "link", BUCKETS)
    lines = (tmp_path / "file").read_text(encoding="ascii").splitlines()
    assert lines[0] == "# dsa-indexer buckets, format 1"
    assert [line for line in lines if line and line[0] != "#"] == ["(1, 128, 0)", "(1, 128, 4)", "(2, 1, 16)"]
    assert read_bucket_file(tmp_path / "link") == BUCKETS


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "file").write_text("old")
    with pytest.raises(ValueError, match="needs both prompt and decode"):
        write_bucket_file(tmp_path / "file", BucketSet(BUCKETS.prompt, []), force=True)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"cannot write .*file: No space left"):
        write_bucket_file(tmp_path / "file", BUCKETS, force=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("text", "value"),
    [("128k", 128000), ("128K", 131072), ("1M", 1 << 20), ("1m", 10**6), ("25.6k", 25600), (" 131,072\r", 131072)],
)
def test_sizes(text, value):
    assert size(text) == value


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5K", "1.024", "8,19", "128KB", "1e3", "0.0001k", "k"])
def test_bad_sizes(text):
    with pytest.raises(argparse.ArgumentTypeError, match="must be a whole number above 0"):
        size(text)


def test_a_file_that_holds_the_programs_output_is_not_replaced(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")
    program = "import sys; from dsa_indexer.warmup.files import replace_file; replace_file(sys.argv[1], b'new')"
    with log.open("a") as output:
        done = subprocess.run([sys.executable, "-c", program, log], stdout=output, stderr=subprocess.PIPE, check=False)
    assert b"output goes there" in done.stderr
    assert log.read_text() == "earlier\n"
