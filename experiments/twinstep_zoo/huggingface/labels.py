"""Gives a classifier the data's classes."""

from twinstep import Facts, UsageError
from twinstep.weights import Lazy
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


def classes_in(config: Settings) -> list[str]:
    names = config.get("id2label") or {}
    return [str(names[number]).casefold() for number in sorted(names, key=int)]


def in_order_of_classes(rows: Lazy, network: Facts) -> Lazy | None:
    """Reorders a pretrained head's rows for the data's classes. With others, it is of no use."""
    then, now = network["pretrained_classes"], classes_in(network["config"])
    if sorted(then) != sorted(now):
        return None
    return rows if then == now else Lazy.of(rows.read()[[then.index(name) for name in now]])
