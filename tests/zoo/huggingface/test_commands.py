"""Finetunes tiny models from the command line, and takes the results back to transformers."""

import csv
import http.server
import json
import shutil
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.numpy import load_file

import twinstep as api
from commands import Run, assert_same_weights, train
from pretrained import colours, like_trainer, loaded, losses_of_trainer, reviews, saved

pytestmark = pytest.mark.system
TOKENS = torch.arange(40).view(2, 20)


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def json_in(output):
    return json.JSONDecoder().raw_decode(output, output.index('{\n "experiment"'))[0]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("gpt2"), "gpt2")


@pytest.fixture(scope="module")
def of_trainer(gpt2, tmp_path_factory):
    return losses_of_trainer(like_trainer(gpt2, "optimizer.lr=1e-2"), tmp_path_factory.mktemp("t"))


@pytest.mark.parametrize(
    "layout",
    [
        ["backend=lightning", "backend.microbatches=2"],
        ["backend=jax", "backend.devices=2", "backend.sharding=fsdp"],
    ],
    ids=lambda layout: layout[0],
)
def test_the_losses_are_those_of_transformers_trainer(gpt2, of_trainer, tmp_path, layout):
    more = "optimizer.lr=1e-2", "backend.activation_checkpointing=true", *layout
    run = train(tmp_path / "run", *like_trainer(gpt2, *more))
    assert of_trainer[-1] < of_trainer[0] - 1
    np.testing.assert_allclose(run.curve(), of_trainer, atol=1e-4)
    metrics = run.summary["metrics"]
    assert metrics["eval/perplexity"] == pytest.approx(np.exp(metrics["eval/loss"]))


def with_lora(base):
    return [
        *("model=causal_lm", f"model.pretrained={base}", "model.lora.rank=2", "model.dropout=0"),
        *("dataset=prose", "dataset.length=32", "schedule.steps=12", "schedule.batch_size=4"),
        *("optimizer.lr=2e-2", "optimizer.eps=1e-4", "eval={every:6,samples:8}"),
        *("model.samples=[The light]", "model.generation.tokens=6"),
    ]


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    base = saved(tmp_path_factory.mktemp("base"), "llama", shard="10kB", initializer_range=0.3)
    run = train(tmp_path_factory.mktemp("lora") / "run", *with_lora(base), "tracker=tensorboard")
    return base, run


def test_lora_learns_and_stores_only_its_adapters(lora):
    _, run = lora
    first, last = run.curve("eval/loss")
    assert last < first
    assert len(run.weights()) == 2 * 2 * 7 and all(".lora_" in name for name in run.weights())
    stored = [load_file(each) for each in run.path.glob("checkpoints/12/**/*.safetensors")]
    assert stored and all(".lora_" in name for each in stored for name in each)


def test_each_evaluation_continues_the_prompts(lora):
    _, run = lora
    for step in (6, 12):
        assert (run.path / f"media/{step}/eval_samples.txt").read_text().startswith("[The light]")
    assert "[The light]" in run.output
    assert b"[The light]" in next(run.path.glob("tensorboard/*")).read_bytes()


def test_lora_goes_from_sharded_lightning_to_jax_unless_its_base_has_changed(lora, tmp_path):
    base, straight = lora
    base, folder = shutil.copytree(base, tmp_path / "base"), tmp_path / "run"
    sharded = "backend.devices=2", "backend.sharding=fsdp"
    stopped = train(folder, *with_lora(base), *sharded, "run.stop_at=6")
    samples = (run.path / "media/6/eval_samples.txt" for run in (stopped, straight))
    assert len({each.read_bytes() for each in samples}) == 1

    base.rename(tmp_path / "kept")
    saved(base, "llama", seed=1)
    assert "the weights of model.pretrained" in train(folder, "backend.devices=1", expect=2).output
    with pytest.raises(api.UsageError, match="other weights than those that the adapters"):
        api.load_torch(folder)
    assert api.load_torch(folder, overrides=[f"model.pretrained={tmp_path / 'kept'}"])

    shutil.rmtree(base)
    (tmp_path / "kept").rename(base)
    assert_same_weights(train(folder, "backend=jax", "backend.devices=1"), straight, 1e-4)


@torch.no_grad()
def test_lora_is_exported_merged_or_as_an_adapter(lora, twinstep, tmp_path):
    base, run = lora
    expected = api.load_torch(run.path)(TOKENS).logits
    assert (expected - loaded("CausalLM", base)(TOKENS).logits).abs().max() > 0.1

    twinstep("export", run.path, "-o", "merged", "--format", "huggingface")
    merged = loaded("CausalLM", tmp_path / "merged")
    assert not any("lora" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)

    twinstep("export", run.path, "-o", "adapter", "--format", "peft")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(adapted(TOKENS).logits, expected, atol=1e-5, rtol=0)
    assert "is not empty" in twinstep("export", run.path, "-o", "merged", "--format=peft", expect=2)

    (tmp_path / "prompts.txt").write_bytes("Newton’s prism\r\n\r\nOf\r\n".encode("utf-8-sig"))
    twinstep("predict", run.path, "A ray", "prompts.txt", "-o", "said.jsonl")
    said = [json.loads(line) for line in (tmp_path / "said.jsonl").read_text().split("\n")[:-1]]
    assert [each["prompt"] for each in said] == ["A ray", "Newton’s prism", "Of"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    for each in said:
        prompt = tokenizer(each["prompt"], return_tensors="pt")
        whole = merged.generate(**prompt, max_new_tokens=6, eos_token_id=[256, 257, 258, 259])
        assert tokenizer.decode(whole[0], skip_special_tokens=True) == "".join(each.values())


def test_a_model_from_a_configuration_learns_to_answer_a_chat(twinstep, tmp_path):
    chats = (
        [{"role": "user", "content": f"{word} {n}"}, {"role": "assistant", "content": word.upper()}]
        for n in range(40)
        for word in ("yes", "no")
    )
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": m}) + "\n" for m in chats)
    )
    data = "dataset.root=chats.jsonl", "dataset.length=24", "+model.config.num_hidden_layers=1"
    twinstep("+experiment=language_model", *data, "schedule.steps=60", "run.dir=run")
    twinstep("predict", "run/export", "no 77", "yes 8", "-o", "said.txt")
    assert (tmp_path / "said.txt").read_text() == "no 77\n→ NO\n\nyes 8\n→ YES\n"


def test_a_text_classifier_needs_nothing_but_its_export(twinstep, tmp_path):
    base, table = saved(tmp_path / "bert", "bert"), reviews(tmp_path / "reviews.csv")
    twinstep(
        *("+experiment=text_classifier", "model.pretrained=bert", "model.length=48", "backend=jax"),
        *(f"dataset.root={table}", "dataset.target=mood", "optimizer.lr=1e-2", "run.dir=run"),
        *("schedule.steps=80", "eval.every=null"),
    )
    assert Run(tmp_path / "run").summary["metrics"]["eval/accuracy"] == 1
    shutil.rmtree(base)
    (tmp_path / "run/export").rename(tmp_path / "moved")
    twinstep("predict", "moved", "=was oooo oooo oooo", table, "-o", "moods.csv")
    first, *others = rows_of(tmp_path / "moods.csv")
    assert first["review"] == "'=was oooo oooo oooo"
    assert len(others) == 96 and all(each["class"] == each["mood"] for each in others)

    twinstep("export", "moved", "-o", "out", "--format", "huggingface")
    classify = transformers.pipeline("text-classification", str(tmp_path / "out"))
    for row, theirs in zip(others[:9], classify([e["review"] for e in others[:9]]), strict=True):
        assert theirs["label"] == row["class"]
        assert theirs["score"] == pytest.approx(float(row["probability"]), abs=1e-4)


@torch.no_grad()
def test_a_decoder_with_lora_predicts_a_number_in_the_targets_units(gpt2, twinstep, tmp_path):
    table = reviews(tmp_path / "reviews.csv")
    twinstep(
        *("+experiment=text_classifier", f"model.pretrained={gpt2}", "model.lora.rank=4"),
        *(f"dataset.root={table}", "dataset.target=stars", "model.length=48", "run.dir=run"),
        *("optimizer.lr=2e-2", "schedule.steps=60", "eval.every=null"),
    )
    assert Run(tmp_path / "run").summary["metrics"]["eval/rmse"] < 3
    lines = table.read_text().splitlines(keepends=True)
    (tmp_path / "few.csv").write_text("".join(each for each in lines if "good" not in each))
    twinstep("eval", "run", "dataset.root=few.csv", "--split", "train", "-o", "scores")
    [scores] = json.loads((tmp_path / "scores/results.json").read_text())
    assert scores["metrics"]["train/mae"] < 3

    twinstep("export", "run", "-o", "out", "--format", "peft")
    config = transformers.AutoConfig.from_pretrained(tmp_path / "out/base")
    model = loaded("SequenceClassification", tmp_path / "out", config=config)
    tokens = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    value = model(**tokens("no 5 was ---- ---- ----", return_tensors="pt")).logits.item()
    assert value * config.target_std + config.target_mean == pytest.approx(120.5, abs=3)


def test_an_image_classifier_agrees_with_its_pipeline(twinstep, tmp_path):
    saved(tmp_path / "resnet", "resnet")
    root = colours(tmp_path / "colours")
    twinstep(
        *("+experiment=image_classifier", "model.pretrained=resnet", f"dataset.root={root}"),
        *("dataset.image_size=16", "schedule={steps:40,batch_size:8}", "optimizer.lr=1e-2"),
        *("eval.every=null", "run.dir=run"),
    )
    twinstep("predict", "run", root, "-o", "classes.csv")
    twinstep("export", "run", "-o", "out", "--format", "huggingface")
    classify = transformers.pipeline("image-classification", str(tmp_path / "out"))
    for row in rows_of(tmp_path / "classes.csv")[::4]:
        theirs = classify(Image.open(row["input"]))[0]
        assert theirs["label"] == row["class"] == row["input"].split("/")[-2]
        assert theirs["score"] == pytest.approx(float(row["probability"]), abs=1e-4)


WRAPPER = """
import peft
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer


class Wrapper(nn.Module):
    def __init__(self, name, rank=0):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.lm = AutoModelForCausalLM.from_pretrained(name)
        if rank:
            self.lm = peft.get_peft_model(self.lm, peft.LoraConfig(r=rank, fan_in_fan_out=True))
        self.extra = nn.Linear(1, 1)

    def forward(self, batch, knobs):
        ids = batch["input_ids"]
        return {"loss": self.lm(ids, attention_mask=ids >= 0, labels=batch["labels"]).loss}
"""


@pytest.mark.parametrize(("backend", "rank"), [("jax", 0), ("lightning", 2)])
def test_a_users_wrapper_is_planned_recomputed_and_exported(
    gpt2, twinstep, tmp_path, backend, rank
):
    (tmp_path / "mine.py").write_text(WRAPPER)
    command = [
        *("--config-dir=.", "+model._target_=mine.Wrapper", f"+model.name={gpt2}"),
        *(f"+model.rank={rank}", "dataset=prose", "dataset.length=16", "eval.samples=4"),
        *("schedule={steps:3,batch_size:4}", "optimizer.lr=0.02", "run.dir=run"),
        *(f"backend={backend}", "backend.activation_checkpointing=true"),
    ]
    plan = json_in(twinstep("plan", *command, "--json"))
    assert plan["parameters"]["parts"]["extra"]["trained"] == 2 and plan["memory"]["peak"]
    twinstep(*command)
    said = twinstep("export", "run", "--config-dir=.", "-o", "out", "--format", "huggingface")
    assert "left out: extra.weight, extra.bias" in " ".join(said.split())
    expected = api.load_torch(tmp_path / "run", config_dir=tmp_path).lm(TOKENS).logits
    assert not torch.allclose(expected, loaded("CausalLM", gpt2)(TOKENS).logits, atol=1e-3)
    torch.testing.assert_close(loaded("CausalLM", tmp_path / "out")(TOKENS).logits, expected)
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "out")) == 260


class NoSuchModel(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()


def test_an_unknown_name_and_a_missing_network_are_told_apart(twinstep, tmp_path):
    def refusal(port):
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "hub")}
        command = "+experiment=language_model", "model.pretrained=some/model"
        return " ".join(twinstep(*command, expect=2, env=env, cold=True).split())

    with http.server.HTTPServer(("127.0.0.1", 0), NoSuchModel) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        unknown = refusal(server.server_port)
        server.shutdown()
    assert "model.pretrained=some/model is no folder, and the hub offers no such model" in unknown
    assert "some/model is not in the hub's cache here, and cannot be" in refusal(server.server_port)
    assert not (tmp_path / "runs").exists()


def test_the_8b_preset_fits_eight_cards_and_its_plan_needs_no_network(twinstep):
    command = "plan", "+experiment=language_model_llama_8b", "--device", "H100", "--json"
    plan = json_in(twinstep(*command, env={"HF_HUB_OFFLINE": "1"}, cold=True))
    assert plan["parameters"]["trained"] == 8_030_261_248
    assert plan["backend"]["devices"] == 8 and plan["device"]["fits"]
