"""`eval`, `predict` and `convert`, as a user runs them."""

import gzip
import json

import h5py
import numpy as np
import pytest

from references import Reference, assert_close
from twinstep import UsageError
from twinstep_zoo.splice import SpliceCnn

TINY = (
    "+experiment=splice",
    "backend=lightning",
    "model={width:8,context:20,kernel_sizes:[11],dilations:[1]}",
    "dataset={window:100,validation_fraction:0.02}",
    "schedule.steps=400",
    "eval={quick_every:200,quick_samples:64,batch_size:64}",
)


@pytest.mark.system
def test_a_short_run_learns_and_reports(trained):
    run = trained(*TINY)
    metrics = run.summary["metrics"]
    assert metrics["eval/donor_1_accuracy"] > 0.3
    assert metrics["eval/acceptor_auc"] > 0.1
    assert run.main_metrics[0] == metrics["eval/donor_1_accuracy"]
    assert {"eval_quick/donor_auc", "eval_quick_train/donor_auc"} <= metrics.keys()
    assert (run.path / "media/400/eval_gene.png").exists()


@pytest.mark.system
def test_eval_repeats_a_runs_figures_and_adds_the_ensemble(trained, twinstep, tmp_path):
    runs = [trained(*TINY), trained(*TINY, "seed=1")]
    twinstep("eval", *(run.path for run in runs), "-o", "scores")
    *members, ensemble = json.loads((tmp_path / "scores/results.json").read_text())
    own = [run.summary["metrics"]["eval/donor_auc"] for run in runs]
    assert [each["metrics"]["eval/donor_auc"] for each in members] == pytest.approx(own, abs=1e-4)
    assert ensemble["metrics"]["ensemble/donor_auc"] > min(own)
    assert ensemble["metrics"]["ensemble/donor_auc"] not in own


def keras_file(path, reference):
    """The reference case, laid out as the released files are."""
    model, weights = (
        reference.json["cases"]["cnn_paper"]["model"],
        reference.tensors("cnn_paper_weights"),
    )
    layers, dilations = [], iter(np.repeat(model["dilations"], 2).tolist())
    with h5py.File(path, "w") as file:
        for name in sorted(
            {key.split("/")[0] for key in weights}, key=lambda name: (len(name), name)
        ):
            size = len(weights.get(f"{name}/kernel", [0]))
            config = {"kernel_size": [size], "dilation_rate": [next(dilations) if size > 1 else 1]}
            layers.append({"name": name, "config": config})
        for key, array in weights.items():
            file[f"model_weights/{key.split('/')[0]}/{key}:0"] = array
        file.attrs["model_config"] = json.dumps({"config": {"layers": layers}})
    return model["context_length"]


def test_converted_weights_predict_the_originals_numbers_on_both_strands(twinstep, tmp_path):
    reference = Reference("splice")
    margin, io = (
        keras_file(tmp_path / "model.h5", reference) // 2,
        reference.tensors("cnn_paper_io"),
    )
    letters = "".join(np.array(list("NACGT"))[io["x"][0].astype(int) @ np.arange(1, 5)])
    opposite = letters[::-1].translate(str.maketrans("ACGT", "tgca"))
    (tmp_path / "in.fa.gz").write_bytes(gzip.compress(f">+\n{letters}\n>-\n{opposite}".encode()))
    twinstep("convert", "splice_cnn", "model.h5", "-o", "export")
    twinstep(
        "predict", "export", "in.fa.gz", "-o", "out.bed", "model.threshold=0", "backend=lightning"
    )
    rows = [line.split("\t") for line in (tmp_path / "out.bed").read_text().splitlines()]
    for strand, step in (("+", 1), ("-", -1)):
        scores = [int(row[4]) / 1000 for row in rows if row[0] == row[5] == strand]
        found = np.reshape(scores, (-1, 2))[::step][margin:-margin]
        assert_close(found, io["eval_mode/probs"][0, :, 1:], 6e-4)


def test_convert_refuses_other_files(tmp_path):
    h5py.File(tmp_path / "other.h5", "w").close()
    (tmp_path / "text.h5").write_text("<html>")
    for name, cause in {
        "other.h5": "not one of SpliceAI's",
        "text.h5": "not a readable HDF5",
    }.items():
        with pytest.raises(UsageError, match=cause):
            SpliceCnn.convert(tmp_path / name)
