"""Gives a classifier's configuration the data's classes."""

from twinstep import Facts, UsageError
from twinstep_zoo.huggingface.configuration import Settings


def with_labels(config: Settings, facts: Facts) -> Settings:
    if facts.get("task") == "regression":
        names, problem = [facts["target"]], "regression"
        # transformers has no place for the scale, so this is for the export's reader.
        config = config | {key: facts[key] for key in ("target_mean", "target_std")}
    elif facts["num_classes"] < 2:
        raise UsageError("A classifier needs at least two classes, and the data has only one.")
    else:
        names = list(map(str, facts.get("class_names") or range(facts["num_classes"])))
        problem = "single_label_classification"
    return config | {
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": problem,
    }
