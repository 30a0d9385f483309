import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from twinstep_zoo.splice import metrics


def test_pooling_in_pieces_equals_ranking_everything_at_once(monkeypatch):
    monkeypatch.setattr(metrics, "_CHUNK", 97)
    rng = np.random.default_rng(0)
    labels = np.eye(3)[rng.choice(3, (40, 50), p=[0.9, 0.05, 0.05])]
    labels[::7], labels[:, 45:] = 0, 0
    scores = np.round(rng.random(labels.shape) + 0.4 * labels, 1).astype(np.float32)
    pieces = np.array_split(np.arange(40), 6)
    found = metrics.pooled({"probabilities": scores[at], "labels": labels[at]} for at in pieces)

    truth, scores = (each[labels.any((1, 2)), :, 2].ravel() for each in (labels, scores))
    assert found["donor_auc"] == pytest.approx(average_precision_score(truth, scores))
    for k in metrics.MULTIPLES:
        best = np.argsort(scores, kind="stable")[-int(k * truth.sum()) :]
        expected = truth[best].sum() / min(len(best), truth.sum())
        assert found[f"donor_{k}_accuracy"] == pytest.approx(expected)


def test_an_empty_selection_is_left_out_and_a_large_one_is_capped():
    labels, scores = np.eye(3)[[[0, 2, 0]]], np.array([[[0, 0, 0.9], [0, 0, 0.5], [0, 0, 0.25]]])
    found = metrics.pooled([{"probabilities": scores, "labels": labels}])
    assert not any("0.5" in key or "acceptor" in key for key in found)
    assert (found["donor_1_accuracy"], found["donor_4_threshold"]) == (0, 0.25)
