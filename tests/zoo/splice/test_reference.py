import math
import os
from pathlib import Path

import numpy as np
import pytest

from references import Bench, Reference, assert_close
from splice_cases import write_checkpoint
from twinstep.config.composer import Composer
from twinstep.config.serialization import to_dict
from twinstep_zoo.splice import Genome, SpliceCnn, SpliceTransformer, checkpoints, released
from twinstep_zoo.splice.data.fasta import Bases, unpack
from twinstep_zoo.splice.data.genes import window
from twinstep_zoo.splice.definition import GROUP
from twinstep_zoo.splice.metrics import pooled

pytestmark = pytest.mark.reference
REFERENCE = Reference("splice")
CASES = REFERENCE.json["cases"]
PAPERS = [name for name, case in CASES.items() if case["model"]["kind"] == "cnn_paper"]
PORTS = [name for name in CASES if name not in PAPERS]
# After one step from rest, SGD's momentum is the gradient.
GRADIENTS = {"name": "sgd", "momentum": 0.5, "lr": 0}


class Case:
    def __init__(self, name):
        self.json, self.io = CASES[name], REFERENCE.tensors(f"{name}_io")
        self.batch = {"sequence": self.io["x"], "labels": self.io["y"]}
        model = self.json["model"]
        self.facts = {"window": model["sequence_length"]}
        self.model = {"context": model["context_length"], "width": model["width"]}
        self.model |= {key: model.get(key, []) for key in ("kernel_sizes", "dilations")}
        family, _, self.variant = model["kind"].partition("_")
        if family == "cnn":
            self.model |= {"_target_": "twinstep_zoo.splice.SpliceCnn", "variant": self.variant}
        else:
            self.model |= {"_target_": "twinstep_zoo.splice.SpliceTransformer", "dropout": 0}
            self.model |= {"blocks": model["n_blocks"], "heads": model["n_heads"]}
            self.model |= {"perceiver": model["perceiver"]}
        stored = REFERENCE.tensors(f"{name}_weights")
        self.weights = {self.name(key): self.layout(key, each) for key, each in stored.items()}
        self.stored_statistics = ["*.running_*"] if self.model["kernel_sizes"] else []

    def name(self, theirs):
        if self.variant == "paper":
            return released.names(len(self.model["dilations"]), GROUP)[theirs]
        return checkpoints.canonical_name(theirs)

    def layout(self, name, array):
        if "attention" in name:
            array = array.reshape(-1, self.model["width"]) if "kernel" in name else array.ravel()
        return array.T if name.endswith("kernel") else array

    def under(self, prefix):
        return {n.removeprefix(prefix): a for n, a in self.io.items() if n.startswith(prefix)}

    def bench(self, backend, **config):
        bench = Bench(backend, self.facts, self.weights, model=self.model, **config)
        module_spec = bench.trainer.module_spec
        assert self.weights.keys() == {*module_spec.parameters, *module_spec.statistics}
        assert sum(map(math.prod, module_spec.parameters.values())) == self.json["parameters"]
        return bench

    def with_stored_statistics(self, backend):
        schedule = {"phases": {"all": {"freeze": self.stored_statistics}}}
        return self.bench(backend, optimizer=GRADIENTS, schedule=schedule)


def assert_results(found, expected):
    for key in ("loss", "grad_norm"):
        assert_close(found[key], expected[key], name=key)


def probabilities_in_training(case, backend):
    from twinstep.contracts.tensors import Lazy

    model = SpliceCnn(**{key: each for key, each in case.model.items() if key != "_target_"})
    weights = {name: Lazy.of(each) for name, each in case.weights.items()}
    if backend == "jax":
        from flax import nnx

        from twinstep_jax.modules import filled

        twin = filled(lambda rngs: model.flax(case.facts, rngs), weights)
        twin.train()
        return nnx.jit(lambda twin: twin.classify(case.batch, {}))(twin)["probabilities"]
    import torch

    from twinstep_lightning.modules import filled

    twin = filled(lambda: model.torch(case.facts), weights).train()
    return twin.classify({"sequence": torch.tensor(case.io["x"])}, {})["probabilities"].detach()


@pytest.mark.parametrize("name", PAPERS)
def test_the_papers_cnn_matches_in_both_modes(name, backend, tmp_path):
    case = Case(name)
    bench = case.with_stored_statistics(backend)
    assert_results(bench.step(case.batch), case.json["eval_mode"])
    assert_close(bench.predict("classify", case.batch)["probabilities"], case.io["eval_mode/probs"])

    bench, expected = case.bench(backend, optimizer=GRADIENTS), case.under("train_mode/")
    assert_results(bench.step(case.batch), case.json["train_mode"])
    assert_close(np.asarray(probabilities_in_training(case, backend)), expected.pop("probs"))
    state = bench.state(tmp_path / "state")
    assert len(expected) == len(bench.trainer.module_spec.statistics)
    for key, values in expected.items():
        assert_close(state[f"model/{case.name(key)}"], values, name=key)


@pytest.mark.parametrize("name", PORTS)
def test_the_ports_logits_and_gradients_match(name, backend, tmp_path):
    case = Case(name)
    bench = case.with_stored_statistics(backend)
    assert_close(bench.predict("classify", case.batch)["logits"], case.io["logits"])
    assert_results(bench.step(case.batch), case.json)
    state, norms = bench.state(tmp_path / "state"), case.under("grad_norm/")
    assert len(norms) == len(bench.trainer.module_spec.parameters)
    for key, expected in norms.items():
        gradient = state[f"optimizer/momentum_buffer/{case.name(key)}"]
        assert_close(np.linalg.norm(gradient), expected.item(), name=key)


@pytest.mark.parametrize("name", PORTS)
def test_the_ports_checkpoints_convert_to_the_same_model(name, tmp_path):
    case = Case(name)
    write_checkpoint(tmp_path / "checkpoint_0", REFERENCE.tensors(f"{name}_weights"))
    unstored = {key: case.model[key] for key in ("context", "dilations")}
    converted = SpliceCnn.convert_given(tmp_path, unstored)
    model = to_dict(converted.definition)
    told = {key: each for key, each in case.model.items() if key not in ("_target_", "dropout")}
    assert {key: model[key] for key in told} == told
    weights = {name: each.read() for name, each in converted.weights.items()}
    model["_target_"] = case.model["_target_"]
    bench = Bench("lightning", converted.facts, weights, model=model)
    assert_close(bench.predict("classify", case.batch)["logits"], case.io["logits"])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "train" in case])
def test_training_with_the_presets_decay_mask_and_staircase_matches(name, backend):
    case = Case(name)
    s, steps = case.json["train"]["settings"], case.json["train"]["steps"]
    preset = "splice_port_80" if case.variant else "splice_transformer"
    config = to_dict(Composer().config([f"+experiment={preset}", "dataset=genome_fly"]))
    steady, decay = config["schedule"]["phases"].values()
    steady["length"] = s["lr_decay_begin_epochs"] * s["steps_per_epoch"]
    rate = s["lr_decay_rate"]
    decay["knobs"]["lr"] |= {"from": rate, "factor": rate, "every": s["steps_per_epoch"]}
    steady["freeze"] = decay["freeze"] = case.stored_statistics
    optimizer = config["optimizer"] | {
        "lr": s["learning_rate"],
        "betas": [s["beta1"], s["beta2"]],
        "weight_decay": s["weight_decay"],
        "clip": s["grad_norm_clip"],
    }
    schedule = config["schedule"] | {"steps": max(s["steps"], steady["length"])}
    bench = case.bench(backend, schedule=schedule, optimizer=optimizer)
    for step, expected in enumerate(steps):
        assert bench.plan(step).knobs["lr"] == pytest.approx(expected["lr"], rel=1e-6)
        assert_close(bench.step(case.batch, step)["loss"], expected["loss"], name=f"step {step}")
    assert_close(bench.predict("classify", case.batch)["logits"], case.io["train/logits"])


@pytest.mark.learn
@pytest.mark.parametrize("name", [*PAPERS, *PORTS])
def test_the_torch_twin_matches_through_the_bridge(name, tmp_path):
    if name in PAPERS:
        test_the_papers_cnn_matches_in_both_modes(name, "bridge", tmp_path)
    else:
        test_the_ports_logits_and_gradients_match(name, "bridge", tmp_path)
    if "train" in CASES[name]:
        test_training_with_the_presets_decay_mask_and_staircase_matches(name, "bridge")


def scored(name):
    tensors, combined = REFERENCE.tensors("metrics"), ("plain", "padded", "no_donors")

    def batch(name):
        return {"probabilities": tensors[f"{name}/probs"], "labels": tensors[f"{name}/y"]}

    if name == "pooled":
        return pooled(map(batch, combined))
    if name == "padded_labelled_only":  # as windows of one position, the unlabelled ones drop out
        return pooled([{key: each.reshape(-1, 1, 3) for key, each in batch("padded").items()}])
    if name != "chunk_weighted":
        return pooled([batch(name)])
    # The port's average is no metric of ours, but it follows from our scores of each chunk.
    chunks, averages = [scored(each) for each in combined], {}
    for key in (key for key in chunks[0] if "num_true" not in key):
        count = f"{key.partition('_')[0]}_num_true"
        values, weights = zip(*((c[key], c[count]) for c in chunks if key in c), strict=True)
        averages[key] = np.average(values, weights=weights)
    return averages


@pytest.mark.parametrize("name", REFERENCE.json["metrics"])
def test_metrics_match(name):
    assert scored(name) == pytest.approx(REFERENCE.json["metrics"][name], abs=1e-6)


@pytest.mark.parametrize("number", range(len(REFERENCE.json["windows"]["genes"])))
def test_windows_from_a_fasta_and_a_table_match(number, tmp_path):
    toy, expected = REFERENCE.json["windows"], REFERENCE.tensors("windows")
    (tmp_path / "toy.fa").write_text(f">toy\n{toy['chromosome']}\n>other\n{toy['chromosome']}\n")
    with (tmp_path / "toy.txt").open("w") as table:
        for n, gene in enumerate(toy["genes"]):
            lists = ["".join(f"{at}," for at in gene[f"{s}_boundaries"]) for s in ("left", "right")]
            for sequence in ("other", "toy") if n == number else ("other",):
                place = sequence, gene["strand"], gene["tx_start"], gene["tx_end"]
                print(f"gene{n}", 0, *place, *lists, sep="\t", file=table)
    source = Genome(
        fasta=tmp_path / "toy.fa",
        annotation=tmp_path / "toy.txt",
        window=toy["sequence_length"],
        max_context=toy["max_context"],
        validation=("toy",),
        min_canonical=0,
    )
    windows = source.open().val
    batch = windows.read(np.arange(len(windows)))
    model = SpliceTransformer(context=toy["cropped_context"])  # A CNN has only some contexts.
    found = {"X": batch["sequence"], "Y": batch["labels"]}
    found["X_cropped"] = model.prepare(batch, None, "eval")["sequence"]
    for key, array in found.items():
        np.testing.assert_array_equal(array, expected[f"gene{number}/{key}"], key, strict=True)


@pytest.mark.skipif(
    "TWINSTEP_SPLICEAI_MODELS" not in os.environ,
    reason="TWINSTEP_SPLICEAI_MODELS does not name a folder with spliceai1.h5 to spliceai5.h5",
)
def test_the_released_models_match(backend, tmp_path):
    sequence = REFERENCE.json["released"]["sequence"]
    (tmp_path / "gene.fa").write_text(f">gene\n{sequence}\n")
    unpack(tmp_path / "gene.fa", tmp_path / "codes")
    for number, expected in enumerate(REFERENCE.tensors("released_probs")["probs"], 1):
        converted = SpliceCnn.convert(
            Path(os.environ["TWINSTEP_SPLICEAI_MODELS"], f"spliceai{number}.h5")
        )
        context = converted.definition.context
        assert converted.definition == SpliceCnn(context=context)
        weights = {name: each.read() for name, each in converted.weights.items()}
        model = {"_target_": "twinstep_zoo.splice.SpliceCnn", "context": context}
        x = window(Bases(tmp_path / "codes", 0, len(sequence)), 0, len(sequence), context)
        found = Bench(backend, converted.facts, weights, model=model).predict(
            "classify", {"sequence": x[None]}
        )
        assert_close(found["probabilities"][0], expected)
