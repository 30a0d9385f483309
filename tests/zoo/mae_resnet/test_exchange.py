"""The original's artifact, written by `export --format original` and read by `convert`."""

import hashlib
import json
import shutil
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest
from flax import serialization, traverse_util

from references import Reference
from shard_servers import environment
from twinstep import UsageError
from twinstep.cli.main import run as main
from twinstep.weights import Lazy, open_weights
from twinstep_zoo.mae_resnet import MaeResNet

REFERENCE = Reference("mae_resnet")
PAST = {"step": 70, "ema_decay": 0.99, "precision": "bf16"}


def case(name):
    """A reference case's `model_config`, and its weights by the original's names."""
    found, stored = REFERENCE.json["cases"][name], REFERENCE.tensors(f"{name}_weights")
    tiled = found.get("tiled_shapes", {})
    return found["model"], {n: np.resize(a, tiled.get(n, a.shape)) for n, a in stored.items()}


def nested(arrays):
    return traverse_util.unflatten_dict(arrays, sep="/")


def save(folder, name="tiny", files=("ema_params.msgpack", "metadata.json"), change=None, **more):
    """Writes an artifact with Flax alone. `change` is applied to every array."""
    config, arrays = case(name)
    folder.mkdir(parents=True, exist_ok=True)
    tree = nested({key: change(each) if change else each for key, each in arrays.items()})
    (folder / files[0]).write_bytes(serialization.msgpack_serialize(tree))
    if files[1:]:
        (folder / files[1]).write_text(json.dumps({"kind": "mae", "model_config": config} | more))
    return folder


def bias(path):
    return MaeResNet.convert(path).weights["fc.bias"].read()


def read_artifact(folder):
    tree = serialization.msgpack_restore((folder / "params_ema/ema_params.msgpack").read_bytes())
    metadata = json.loads((folder / "params_ema/metadata.json").read_text())
    return traverse_util.flatten_dict(tree, sep="/"), metadata


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return MaeResNet.convert(save(tmp_path_factory.mktemp("wide"), "wide", step=9, ema_decay=0.5))


@pytest.mark.reference
def test_the_export_has_the_originals_names_values_and_metadata(wide, tmp_path):
    wide.definition.export_as("original", wide.weights, wide.facts | {"original": PAST}, tmp_path)
    (config, expected), (found, metadata) = case("wide"), read_artifact(tmp_path)
    assert found.keys() == expected.keys()
    for name, each in expected.items():
        np.testing.assert_array_equal(found[name], each, strict=True, err_msg=name)
    assert metadata == {
        "format": "flax.msgpack",
        "kind": "mae",
        "backend": "jax",
        "ema_decay": 0.99,
        "step": 70,
        "path": "params_ema/ema_params.msgpack",
        "model_config": config | {"use_bf16": True},
    }
    assert len(list((tmp_path / "params_ema").iterdir())) == 2


def test_converted_weights_keep_their_history_and_an_export_keeps_the_facts(wide, tmp_path, capsys):
    facts = {**wide.facts, "image_size": [32, 48]}
    wide.definition.export_as("original", wide.weights, facts, tmp_path)
    assert "pictures of 256×256, not 32×48" in capsys.readouterr().err
    assert read_artifact(tmp_path)[1].items() >= {"step": 9, "ema_decay": 0.5}.items()
    assert MaeResNet.convert(tmp_path).facts == facts
    # The original trains on in this work directory, so our notes no longer describe the weights.
    save(tmp_path / "params_ema")
    assert MaeResNet.convert(tmp_path).facts["image_size"] == [256, 256]


def test_what_the_original_cannot_load_is_refused(wide, tmp_path):
    def refusal(weights=wide.weights, **settings):
        with pytest.raises(UsageError) as error:
            replace(wide.definition, **settings).export_as(
                "original", weights, wide.facts, tmp_path
            )
        return str(error.value)

    assert "such as model.base_channels=32" in refusal(base_channels=8)
    assert "cannot load model.patch_size=3" in refusal(patch_size=3)
    assert "fc.bias" in refusal({n: each for n, each in wide.weights.items() if n != "fc.bias"})
    diverged = Lazy.of(np.full(wide.weights["fc.bias"].shape, np.nan, np.float32))
    assert "fc.bias has values that are not finite" in refusal(wide.weights | {"fc.bias": diverged})


def test_a_work_directory_is_read_in_the_originals_order(tmp_path, capsys):
    from flax.training import checkpoints

    arrays = case("tiny")[1]
    stored = arrays["fc/bias"]
    save(tmp_path, files=("ema_model.msgpack", "ema_model.metadata.json"), change=lambda a: a + 1)
    for path in (tmp_path, tmp_path / "ema_model.metadata.json"):
        np.testing.assert_array_equal(bias(path), stored + 1)
    save(tmp_path, change=lambda a: a + 2)
    np.testing.assert_array_equal(bias(tmp_path), stored + 2)
    assert "comes without" not in capsys.readouterr().err

    for step in (9, 10):
        ema = nested({name: each + step for name, each in arrays.items()})
        state = {"step": step, "params": nested(arrays), "ema_params": ema, "ema_decay": 0.9}
        checkpoints.save_checkpoint(tmp_path / "checkpoints", state, step, keep=2)
    (tmp_path / "checkpoints/checkpoint_11.orbax-checkpoint-tmp-1").mkdir()
    np.testing.assert_array_equal(bias(tmp_path), stored + 10)
    np.testing.assert_array_equal(bias(tmp_path / "checkpoints/checkpoint_9"), stored + 9)
    assert "model.patch_size=2 and model.dropout_prob=0 are assumed" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "checkpoints/checkpoint_10")
    (tmp_path / "checkpoints/checkpoint_10").mkdir()
    with pytest.raises(UsageError, match="checkpoint_10 is not a whole Orbax checkpoint"):
        bias(tmp_path)

    # A single host's artifact has one more axis.
    config = case("tiny")[0] | {"dropout_prob": 0.25}
    save(tmp_path / "params_ema", change=lambda a: a[None] + 3, model_config=config, step=10)
    np.testing.assert_array_equal(bias(tmp_path), stored + 3)
    earlier = MaeResNet.convert(tmp_path / "checkpoints/checkpoint_9")
    assert (earlier.definition.dropout_prob, earlier.facts["original"]["step"]) == (0.25, 9)


def test_the_command_may_name_a_vae_of_other_sizes(vae, tmp_path, capsys):
    words = "convert", "mae_resnet", str(save(tmp_path / "in")), "-o", str(tmp_path / "out")
    assert main([*words, f"model.vae={vae[1]}"]) == 0
    assert open_weights(str(tmp_path / "out")).card["model"]["vae"] == str(vae[1])
    assert "stabilityai" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["tiny", "wide"])
def test_weights_without_metadata_tell_their_sizes(name, tmp_path):
    found, config = MaeResNet.convert(save(tmp_path, name, ["ema_params.msgpack"])), case(name)[0]
    model = found.definition
    assert (model.base_channels, list(model.layers)) == (config["base_channels"], config["layers"])
    assert model.input_patch_size == config["input_patch_size"]
    assert model.in_channels(found.facts) == config["in_channels"]


def test_the_command_says_how_weights_without_metadata_are_folded(tmp_path):
    file = save(tmp_path, files=["x.msgpack"]) / "x.msgpack"
    found = MaeResNet.convert_given(file, {"input_patch_size": 2})
    assert (found.definition.input, found.facts["channels"]) == ("pixel", 1)


def test_absent_keys_have_the_originals_defaults_and_a_bom_is_ignored(tmp_path):
    config = {key: each for key, each in case("tiny")[0].items() if key != "patch_size"}
    (save(tmp_path) / "metadata.json").write_text(json.dumps({"model_config": config}), "utf-16")
    assert MaeResNet.convert(tmp_path).definition.patch_size == 4


def test_other_files_are_refused_with_the_cause(tmp_path):
    def refusal():
        with pytest.raises(UsageError) as error:
            MaeResNet.convert(tmp_path)
        return str(error.value)

    assert "has no ema_params.msgpack" in refusal()
    save(tmp_path, kind="gen")
    assert "of the kind gen" in refusal()
    save(tmp_path, model_config={"width": 3})
    assert "model_config.width" in refusal()
    file = save(tmp_path) / "ema_params.msgpack"
    for content in (file.read_bytes()[:-9], b"", b"version https://git-lfs"):
        file.write_bytes(content)
        assert f"{file} is not a Flax msgpack file" in refusal()
    headless = {key: each for key, each in nested(case("tiny")[1]).items() if key != "fc"}
    file.write_bytes(serialization.msgpack_serialize(headless))
    assert "it lacks fc.bias" in refusal()


def hub(folder, fetched):
    """Serves `folder` on loopback as the model repository Goodeat/drifting."""
    names = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]
    commit = "1" * 40

    def digest(name):
        return hashlib.sha1((folder / name).read_bytes()).hexdigest()

    def entry(name):
        size = (folder / name).stat().st_size
        return {"type": "file", "path": name, "rfilename": name, "size": size, "oid": digest(name)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, entries = urlsplit(self.path).path, [entry(each) for each in names]
            self.send_response(200)
            if "/resolve/" in path:
                fetched.add(name := path.split("/", 5)[5])
                content = (folder / name).read_bytes()
                self.send_header("ETag", digest(name))
            else:
                model = {"id": "Goodeat/drifting", "sha": commit, "siblings": entries}
                content = json.dumps(entries if "/tree/" in path else model).encode()
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


@pytest.mark.system
def test_a_hub_repository_lists_its_models_and_gives_only_the_chosen_one(twinstep, tmp_path):
    save(tmp_path / "repo/models/mae/jax/a")
    save(tmp_path / "repo/models/mae/jax/b", change=lambda a: a + 1)
    save(tmp_path / "repo/models/gen/jax/c", kind="gen")
    with hub(tmp_path / "repo", fetched := set()) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = environment(server.server_port, tmp_path) | {"HF_HOME": str(tmp_path / "hub")}
        command, options = ("convert", "mae_resnet", "-o", "out"), {"env": env, "cold": True}
        listed = twinstep(*command, "hf://Goodeat/drifting", expect=2, **options)
        twinstep(*command, "hf://b", **options)
        server.shutdown()
    assert listed.strip().endswith("the path: models/mae/jax/a, models/mae/jax/b")
    assert [each for each in fetched if "msgpack" in each] == [
        "models/mae/jax/b/ema_params.msgpack"
    ]
    found = open_weights(str(tmp_path / "out")).raw["fc.bias"].read()
    np.testing.assert_array_equal(found, case("tiny")[1]["fc/bias"] + 1)


@pytest.mark.system
def test_a_run_is_exported_converted_back_and_joins_an_ensemble(
    trained, pictures, twinstep, tmp_path
):
    data = "dataset=image_folder", f"dataset.root={pictures}", "dataset.image_size=16"
    short = "backend=lightning", "schedule.steps=10", "schedule.batch_size=4"
    run = trained("+experiment=mae_resnet", *data, *short, "model.base_channels=32")

    def chances(*runs):
        twinstep("predict", *runs, pictures / "val/b", "backend=lightning", "-o", "out.csv")
        return (tmp_path / "out.csv").read_text()

    for kind, name, decay in (("auto", "ema", 0.98), ("raw", "model", 0)):
        twinstep("export", run.path, "--format=original", f"--weights={kind}", "-o", name)
        arrays, metadata = read_artifact(tmp_path / name)
        np.testing.assert_array_equal(arrays["fc/kernel"], run.weights(name)["fc.weight"].T)
        assert (metadata["step"], metadata["ema_decay"]) == (10, decay)
    twinstep("convert", "mae_resnet", "ema", "-o", "back")
    assert chances("back") == chances(run.path) == chances(run.path, "back")
    features = "predict", run.path, "back", pictures / "val/b", "-o", "out.npz"
    assert "cannot be averaged" in twinstep(*features, expect=2)
    assert not (tmp_path / "out.npz").exists()
