"""The dataset as a user meets it: in training, `eval` and `prepare`."""

import json
import lzma
import re
import signal
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from commands import PROJECT, Command, toy, train
from twinstep_zoo.text import dataset

BOOK = lzma.decompress((Path(dataset.__file__).parent / "prose/opticks.txt.xz").read_bytes())


def bigram(root, cache, *overrides):
    return toy(f"dataset.root={root}", f"dataset.cache={cache}", *overrides, experiment="bigram")


@pytest.mark.system
def test_a_plain_module_learns_on_two_ranks_that_share_the_cache(write, twinstep, tmp_path):
    write("corpus/test.txt", BOOK[-5000:])
    root = write("corpus/train.txt", BOOK[:50_000]).parent
    arguments = bigram(root, tmp_path / "cache", "backend.devices=2", "dataset.workers=1")
    run = train(tmp_path / "run", *arguments)
    assert run.summary["metrics"]["eval/loss"] < 0.7 * run.curve()[0]
    logs = "".join(log.read_text() for log in run.path.glob("logs/*"))
    assert logs.count(f"twinstep Tokenising {root}/train.txt\n") == 1
    testing = "--split", "test", "backend.devices=1", f"--config-dir={PROJECT}"
    rows = -(-5001 // 64)
    assert re.search(rf"examples +{rows}\b", twinstep("eval", run.path, *testing))


@pytest.mark.system
def test_bad_input_stops_with_a_message(write, twinstep, tmp_path):
    assert "dataset.root" in twinstep(*toy(experiment="bigram"), expect=2)
    path = write("a.jsonl", '{"text": "a"}\n{"text": \n')
    output = twinstep(*bigram(path, tmp_path / "cache"), expect=2)
    assert "a.jsonl, line 2, is not valid JSON" in output and "Traceback" not in output


@pytest.mark.system
def test_a_kill_leaves_nothing_that_is_taken_for_tokens(write, twinstep, tmp_path):
    arguments = "prepare", *bigram(write("a.txt", BOOK * 10), tmp_path / "cache")
    command = Command(*arguments, cwd=tmp_path)
    command.wait_for(lambda: any(p.stat().st_size for p in tmp_path.glob("cache/**/tokens.npy")))
    command.signal(signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    assert f"{10 * len(BOOK) + 1:,} tokens in" in twinstep(*arguments)
    assert not list(tmp_path.glob("cache/**/draft-*"))


def corpus(path, megabytes):
    """Writes copies of the book, as one text or as a record for each paragraph."""
    text = (BOOK * (megabytes * 10**6 // len(BOOK) + 1))[: megabytes * 10**6].decode(
        errors="ignore"
    )
    texts = [f"{n} {each}" for n, each in enumerate(text.split("\n\n"))]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=len(texts))
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"text": each}) + "\n" for each in texts))
    else:
        path.write_text(text)
    return path


def measured(arguments, folder):
    """Returns a command's seconds, CPU seconds, and the peak megabytes of all its processes."""
    start, cpu, peak = time.monotonic(), 0, 0
    command = Command(*arguments, cwd=folder, cold=True)
    process = psutil.Process(command.pid)
    while command.status is None:
        family = [process, *process.children(recursive=True)]
        peak = max(peak, sum(each.memory_info().rss for each in family))
        cpu = sum(process.cpu_times()[:4])
        time.sleep(0.02)
    command.wait()
    return time.monotonic() - start, cpu, peak / 1e6


@pytest.mark.learn
@pytest.mark.parametrize("suffix", ["txt", "jsonl", "parquet"])
def test_ten_times_the_text_is_tokenised_in_the_same_memory(tmp_path, suffix):
    from transformers import AutoTokenizer

    name = tmp_path / "gpt2"  # A folder keeps the network out of the times.
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(name)
    peaks = []
    for megabytes in (5, 50):
        path = corpus(tmp_path / f"{megabytes}.{suffix}", megabytes)
        arguments = "prepare", *bigram(path, tmp_path / "cache", f"dataset.tokenizer={name}")
        seconds, cpu, peak = measured(arguments, tmp_path)
        again = measured(arguments, tmp_path)
        print(
            f"\n{megabytes} MB of {suffix}: {seconds:.1f} s, {cpu:.1f} s of CPU, {peak:.0f} MB; "
            f"from the cache {again[0]:.1f} s, {again[1]:.1f} s of CPU, {again[2]:.0f} MB"
        )
        peaks.append(peak)
    # Detecting the encoding reads up to 32 MiB, whatever the file's size.
    assert peaks[1] < peaks[0] + 45
