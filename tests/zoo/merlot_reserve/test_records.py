"""Pretraining on TFRecords that TensorBoard's writer frames, around protobuf encoded by hand."""

import contextlib
import gzip
import io
import json
import re
import signal
import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.summary.writer.record_writer import RecordWriter

import shard_servers
from commands import Command, Run, assert_same, train
from twinstep import Draws, UsageError
from twinstep.settings import SettingError
from twinstep_zoo.merlot_reserve import MerlotReserve, tokens
from twinstep_zoo.merlot_reserve.data.merlot_records import MerlotRecords
from twinstep_zoo.merlot_reserve.data.recorded import Recording
from twinstep_zoo.merlot_reserve.tokens import END, LTOVPOOL, MASK, START

SIZES = {"num_segments": 4, "lang_seq_len": 40, "seq_len": 120, "text_span_budget": 3}
MODEL = MerlotReserve(output_grid=(2, 2), vocab_size=300, **SIZES)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


def field(number, content):
    return varint(8 * number + 2) + varint(len(content)) + content


def encoded(values):
    if isinstance(values, bytes):
        return field(1, field(1, values))
    if values and isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def jpeg(*shape, level=100):
    Image.fromarray(np.full(shape, level, np.uint8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def payload(number, changes=(), index="video_src_idx", padding=0):
    """Four segments, of which the last is another video's. Each says `number` + 10 twice."""
    features = {"c00/random_text": [START, *range(20, 290), END], "c00/meta": b" " * padding}
    for n in range(4):
        segment = {
            "image/encoded": jpeg(18, 32, 3, level=(40 * n + 7 * number) % 256),
            "spectrogram/encoded": jpeg(64, 188, level=50 + n),
            "spectrogram/magic_number": [50.0],
            index: [n // 3],
            "playback_speed": [1 + n % 2],
            "tok_ids": [10 + number] * 2,
            "tok_start_times": [0.5, 4.0],
            "tok_end_times": [1.0, 4.5],
            "title": [200 + n] if n in (0, 3) else [],
        }
        features |= {f"c{n:02}/{name}": each for name, each in segment.items()}
    features = {n: each for n, each in (features | dict(changes)).items() if each is not None}
    entries = (field(1, n.encode()) + field(2, encoded(each)) for n, each in features.items())
    return field(1, b"".join(field(1, each) for each in entries))


def write(path, payloads):
    """Returns the offset of each record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    offsets = []
    with path.open("wb") as file:
        for each in payloads:
            offsets.append(file.tell())
            RecordWriter(file).write(each)
    return offsets


def write_set(root, files=3, each=4, held_out=4):
    for n in range(files):
        write(root / f"train{n:05}of32800.tfrecord", [payload(n * each + i) for i in range(each)])
    if held_out:
        write(root / "val00000of00001.tfrecord", [payload(100 + i) for i in range(held_out)])
    return root


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.fixture
def opened(tmp_path):
    def call(root, **settings):
        return MerlotRecords(root=str(root), cache=str(tmp_path / "cache"), **settings).open()

    return call


def numbers(records):
    return [each["c00/tok_ids"][0] - 10 for each in records]


def all_of(source):
    return numbers(source.at(np.arange(len(source))))


def read(data, keys, model=MODEL, step=0):
    keys = np.arange(keys) if isinstance(keys, int) else keys
    return model.prepare_data(data).train.read(keys, Draws(0, "train", step, np.arange(len(keys))))


def streamed(data, steps, rows=(0,), size=1, position=None):
    with contextlib.closing(data.stream.reading(np.array(rows), size, 0, position)) as reading:
        keys = [reading.take(step, "", np.ones(size, bool)) for step in range(steps)]
        return np.concatenate(keys), json.loads(json.dumps(reading.position()))


def test_files_go_to_the_splits_that_they_name(opened, tmp_path, capsys):
    root = write_set(tmp_path / "data")
    write(root / "test000of001.tfrecord", [payload(150)])
    (root / "train00003of32800.tfrecord").touch()
    data = opened(root)
    assert all_of(data.train) == [*range(12)] and all_of(data.val) == [100, 101, 102, 103]
    assert all_of(data.further["test"]()) == [150]
    assert "skipped 1 empty file(s)" in " ".join(capsys.readouterr().err.split())
    assert opened(root.rename(tmp_path / "moved")).fingerprint == data.fingerprint
    write(tmp_path / "moved/train00001of32800.tfrecord", [payload(n) for n in (4, 5, 6, 8)])
    assert opened(tmp_path / "moved").fingerprint != data.fingerprint


@pytest.mark.parametrize("stream", [False, True])
def test_without_named_files_the_last_are_held_out(opened, tmp_path, stream):
    root = write_set(tmp_path / "data", 50, 1, held_out=0)
    assert all_of(opened(root, stream=stream).val) == [46, 47, 48, 49]
    assert opened(root, stream=stream, val_fraction=0).val is None
    data = opened(root / "train0000{0..3}of32800.tfrecord", stream=stream, val_root=f"{root}/*3of*")
    assert all_of(data.val) == [3, 13, 23, 33, 43] and all_of(data.train) == [0, 1, 2]


def test_a_key_without_effect_is_refused(opened, tmp_path):
    for idle in ({"lanes": 2}, {"retries": 1}, {"val_root": "a", "val_fraction": 0.5}):
        with pytest.raises(SettingError, match="has no effect"):
            MerlotRecords(root="a", **idle)
    with pytest.raises(UsageError, match="val_fraction has no effect"):
        opened(write_set(tmp_path / "data", 2, 1, 1), val_fraction=0.5)


@pytest.mark.parametrize("index", ["video_src_idx", "video_src_index"])
def test_packed_videos_are_told_apart_under_either_name(opened, tmp_path, index):
    write(path := tmp_path / "a.tfrecord", [payload(0, index=index)])
    batch = read(opened(path), 1)
    assert batch["video_src_index"].tolist() == [[0, 0, 0, 1]]
    np.testing.assert_allclose(batch["audio_clips"][0, ::3, 0, 0], [1, 1.02, 1.04, 1.06], 1e-6)
    assert batch["audio_clips"][0, ::3, 0, -1].tolist() == [1, 2, 1, 2]


def test_a_shorter_model_gets_every_run_of_segments_with_its_videos_title(opened, tmp_path):
    (tmp_path / "tokenizer.json").write_text((tokenizer := tokens.train(["title: a"], 300)).json)
    write(path := tmp_path / "a.tfrecord", [payload(0)])
    sizes = SIZES | {"num_segments": 1, "num_segment_groups": 1, "mask_rate": 0.4}
    model = MerlotReserve(output_grid=(2, 2), tokenizer=str(tmp_path / "tokenizer.json"), **sizes)
    data = opened(path)
    assert model.prepare_data(data).facts["tokenizer"] == tokenizer.json
    batch, found = read(data, np.zeros(24, int), model), set()
    for clips, (matching,) in zip(batch["audio_clips"], batch["audio_text_matching"], strict=True):
        segment = round(clips[0, 0, 0] * 50) - 50
        fields = {"title:": [203 if segment == 3 else 200], "description:": [], "tags:": []}
        prefix = [n for name, ids in fields.items() for n in (START, *tokenizer.encode(name), *ids)]
        assert matching[: len(prefix) + 2].tolist() == [*prefix, END, LTOVPOOL]
        found.add(segment)
    assert found == {0, 1, 2, 3}
    assert not tokenizer.is_wordlike(START)


FAULTS = {
    "lacks the feature c02/playback_speed": {"c02/playback_speed": None},
    "lacks the feature c01/video_src_idx": {"c01/video_src_idx": None},
    "has 2 values in c02/playback_speed": {"c02/playback_speed": [1, 2]},
    "has float values in c01/tok_ids": {"c01/tok_ids": [1.0, 2.0]},
    "has 1 token(s) in c01/tok_ids, but 2 start(s)": {"c01/tok_ids": [11]},
    "has the token 300 in c00/title": {"c00/title": [300]},
    "has the token -1 in c00/random_text": {"c00/random_text": [-1]},
    "has the special token 3 in c03/tok_ids": {"c03/tok_ids": [MASK, 11]},
    "has no whole JPEG picture in c01/image/encoded": {"c01/image/encoded": jpeg(64, 64)[:-20]},
    "has 188 rows and 64 columns in c00/spec": {"c00/spectrogram/encoded": jpeg(188, 64)},
    "has 0 in c00/spectrogram/magic_number": {"c00/spectrogram/magic_number": [0.0]},
    "has a value in c00/tok_end_times that is not finite": {"c00/tok_end_times": [np.nan, 1.0]},
    "has 3 segments": {"c03/image/encoded": None},
    "does not hold a protobuf Example": b"\xff\xff",
    "is damaged: its content does not match its checksum": {},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_record_is_named_or_gets_no_weight(opened, tmp_path, fault):
    second = FAULTS[fault] if isinstance(FAULTS[fault], bytes) else payload(1, FAULTS[fault])
    offsets = write(path := tmp_path / "a.tfrecord", [payload(0), second, payload(2)])
    if not FAULTS[fault]:
        flip(path, offsets[1] + 500)
    place = re.escape(f"{path}, record 2 at byte {offsets[1]}, {fault}")
    with pytest.raises(UsageError, match=f"{place}.*skip_damaged=true"):
        read(opened(path), 3)
    with pytest.warns(UserWarning, match=f"{place}.*It is skipped"):
        batch = read(opened(path, skip_damaged=True), 3)
    batch = MODEL.prepare(batch, Draws(0, "train", 0, np.arange(3)), "train")
    assert batch["weight"].tolist() == [1, 0, 1] and batch["damaged"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", ["lacks its last 5 byte", "within its header", "its length does"])
def test_a_broken_file_is_named_or_used_as_far_as_it_is_whole(opened, tmp_path, stream, fault):
    offsets = write(path := tmp_path / "a.tfrecord", map(payload, range(3)))
    if fault == "its length does":
        flip(path, offsets[2] + 7)
    else:
        path.write_bytes(path.read_bytes()[: -5 if "last" in fault else offsets[2] + 3])
    with pytest.raises(UsageError, match=f"a.tfrecord, record 3 at byte {offsets[2]}, .*{fault}"):
        opened(path, stream=stream)
    data = opened(path, stream=stream, skip_damaged=True)
    assert all_of(data.train) == [0, 1]
    if stream:
        assert data.stream.counts(streamed(data, 2)[1])["damaged_shards"] == 1


def test_other_files_and_models_are_refused_at_the_start(opened, tmp_path):
    write(path := tmp_path / "a.tfrecord", [payload(0, {"c00/random_text": []})])
    with pytest.raises(UsageError, match=r"dataset\.random_text=false"):
        opened(path)
    data = opened(path, random_text=False, skip_damaged=True)
    assert "random_text" not in read(data, 1)
    with pytest.raises(UsageError, match=r"None of the first 1 record.*has 4 segments"):
        MerlotReserve().prepare_data(data)
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UsageError, match="is compressed"):
        opened(path)
    write(path, [payload(0, {"c00/image/encoded": None})])
    with pytest.raises(UsageError, match=r"whole pretraining record.*c00/image/encoded"):
        opened(path, skip_damaged=True)


def test_a_stream_continues_within_a_file_and_still_knows_its_records_places(opened, tmp_path):
    offsets = {}
    for n in range(2):
        path = tmp_path / f"data/train{n}.tfrecord"
        records = (payload(5 * n + i, padding=600_000) for i in range(5))
        offsets[str(path)] = write(path, records)
    data = opened(tmp_path / "data", stream=True, shuffle_mb=1, val_fraction=0)
    whole, end = streamed(data, 5, [0, 1], 2)
    assert sorted(numbers(whole)) == [*range(10)]
    assert data.stream.counts(end) == {"shards": 0, "epoch": pytest.approx(1)}
    position = streamed(data, 3, [0, 1], 2)[1]
    rest = streamed(data, 2, [1], 2, position)[0]
    assert [each.place for each in rest] == [each.place for each in whole[7::2]]
    assert all(offsets[file][number] == at for file, number, at in (e.place for e in whole))
    assert [len(Recording(each)) for each in rest] == [4, 4]
    assert set(read(data, rest)["text2audio"][0].flat) & {10 + numbers(rest)[0]}


_AT_A_URL = """
import sys, numpy as np
from twinstep_zoo.merlot_reserve.data.merlot_records import MerlotRecords
data = MerlotRecords(root=sys.argv[1]).open()
reading = data.stream.reading(np.arange(2), 2, 0, None)
records = [*reading.take(0, "", np.ones(2, bool)), *data.val.at(np.arange(1))]
reading.close()
print(data.fingerprint, *(e["c00/tok_ids"][0] - 10 for e in records), records[-1].place)
assert "torch" not in sys.modules
"""


@pytest.mark.system
def test_a_bucket_gives_the_records_of_a_disk(opened, tmp_path):
    local = opened(write_set(tmp_path / "served/data"), stream=True)
    with shard_servers.store(tmp_path / "served") as server:
        done = subprocess.run(
            [sys.executable, "-c", _AT_A_URL, "gs://bucket/data"],
            env=shard_servers.environment(server.port, tmp_path),
            capture_output=True,
            text=True,
            check=False,
        )
    assert not done.returncode, done.stderr
    first, second = numbers(streamed(local, 1, [0, 1], 2)[0])
    place = "gs://bucket/data/val00000of00001.tfrecord, record 1 at byte 0,"
    assert done.stdout.splitlines()[-1] == f"{local.fingerprint} {first} {second} 100 {place}"


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    root = write_set(tmp_path_factory.mktemp("records"))
    flip(root / "train00001of32800.tfrecord", 500)
    flip(root / "val00000of00001.tfrecord", 500)
    return (
        "+experiment=merlot_reserve_records",
        f"dataset={{root:'{root}',stream:true,skip_damaged:true}}",
        "model={vocab_size:300,num_segments:4,output_grid:[2,2],lang_seq_len:16,seq_len:20}",
        "model={text_span_budget:2,text_span_length:4,joint_num_layers:1}",
        "schedule={steps:12,batch_size:4}",
        "log.every=1",
        "checkpoint.every=2",
    )


@pytest.mark.system
def test_a_killed_run_on_records_continues_exactly(arguments, trained, tmp_path):
    arguments = *arguments, "backend=lightning"
    run = Run(tmp_path / "run")
    command = Command(*arguments, f"run.dir={run.path}", cwd=tmp_path)
    command.wait_for(lambda: run.checkpoints).signal(signal.SIGKILL)
    command.wait(-signal.SIGKILL)
    assert_same(train(run.path, *arguments), whole := trained(*arguments))
    assert "record 1 at byte 0, is damaged" in " ".join(whole.output.split())
    assert whole.curve("train/damaged").sum() > 0
    assert whole.summary["metrics"]["eval/imgs_to_audio_chance"] == 1 / (3 * 4)


@pytest.mark.system
def test_both_backends_give_one_curve_on_records(arguments, trained):
    jax, lightning = (trained(*arguments, f"backend={each}") for each in ("jax", "lightning"))
    np.testing.assert_allclose(jax.curve(), lightning.curve(), rtol=5e-3)
