"""PriorBox and DetectionOutput against their definitions, as loops, for the options that no recording has."""

import numpy as np
import pytest

import nnconvert
from nnconvert._errors import UnsupportedError, UsageError
from nnconvert._formats.open import open_checkpoint
from nnconvert._frontends.lower import lower
from tests.generators.caffe_layers import layer
from tests.support.caffe_files import write_net
from tests.support.cases import Case
from tests.support.lowering import assert_close, runner

CLASSES = 3


def decoded(offset, prior, variance, code):
    size, offset = np.tile(prior[2:] - prior[:2], 2), offset * variance
    if code != "CENTER_SIZE":
        return prior + offset * (size if code == "CORNER_SIZE" else 1)
    centre, reach = (prior[:2] + prior[2:]) / 2 + offset[:2] * size[:2], np.exp(offset[2:]) * size[:2] / 2
    return np.concatenate([centre - reach, centre + reach])


def overlap(a, b):
    sides = np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])
    if sides.min() <= 0:
        return 0
    return sides.prod() / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - sides.prod())


def detections(offsets, scores, priors, options):
    rows, (corners, variances) = [], priors.reshape(2, -1, 4)
    variances = np.ones_like(variances) if options["variance_encoded_in_target"] else variances
    for image in range(len(scores)):
        found = []
        for label in sorted(set(range(CLASSES)) - {options["background_label_id"]}):
            own = offsets[image].reshape(len(corners), -1, 4)[:, 0 if options["share_location"] else label]
            ranked = sorted(enumerate(scores[image].reshape(-1, CLASSES)[:, label]), key=lambda pair: -pair[1])
            kept = []
            for index, score in ranked[: options["top_k"]] if options["top_k"] > 0 else ranked:
                box = decoded(own[index], corners[index], variances[index], options["code_type"])
                if score > options["confidence_threshold"] and all(overlap(box, row[3:]) <= 0.3 for row in kept):
                    kept.append(np.float32([image, label, score, *box]))
            found += kept
        best = sorted(found, key=lambda row: -row[2])[: options["keep_top_k"]] if options["keep_top_k"] > 0 else found
        rows += sorted(best, key=lambda row: (row[1], -row[2]))
    return np.float32(rows or [[image, *[-1] * 6] for image in range(len(scores))])[None, None]


def detector(folder, options, shapes, nms=""):
    settings = " ".join(f"{name}: {value}" for name, value in options.items() if name != "top_k")
    settings += f" num_classes: {CLASSES} nms_param {{ top_k: {options.get('top_k', -1)} {nms} }}"
    layers = [
        layer("Input", "more", "", tops="scores priors"),
        layer("DetectionOutput", "out", "data scores priors", "detection_output", settings),
    ]
    return lower(open_checkpoint(write_net(folder, (1, 4), layers)), shapes)


def random_inputs(rng, batch, count, is_shared):
    start = rng.uniform(0, 0.5, (count, 2))
    priors = np.stack(
        [np.hstack([start, start + rng.uniform(0.2, 0.5, (count, 2))]), rng.uniform(0.1, 0.3, (count, 4))]
    )
    offsets = rng.normal(0, 0.7, (batch, count * 4 * (1 if is_shared else CLASSES)))
    return [np.float32(x) for x in (offsets, rng.random((batch, count * CLASSES)), priors.reshape(1, 2, -1))]


@pytest.mark.parametrize("seed", range(24))
def test_detections_at_any_batch_and_count_of_priors(tmp_path, seed):
    rng = np.random.default_rng(seed)
    options = {
        "code_type": ("CORNER", "CENTER_SIZE", "CORNER_SIZE")[seed % 3],
        "confidence_threshold": (0.1, 0.5, 0.9, 1.5)[seed % 4],
        "share_location": rng.integers(2),
        "variance_encoded_in_target": rng.integers(2),
        "background_label_id": rng.integers(-1, CLASSES),
        "top_k": rng.choice([-1, 3, 50]),
        "keep_top_k": rng.choice([-1, 4, 200]),
    }
    first, *others = (random_inputs(rng, *size, options["share_location"]) for size in ((2, 12), (3, 20), (1, 2)))
    run = runner(tmp_path, detector(tmp_path, options, [x.shape for x in first]))
    for inputs in (first, *others):
        assert_close(run(*inputs), [detections(*inputs, options)], 1e-5)


def test_an_adaptive_threshold_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match=r"eta is 0\.9"):
        detector(tmp_path, {}, [(2, 4), (2, CLASSES), (1, 2, 4)], "nms_threshold: 0.7 eta: 0.9")


def test_priors_follow_the_images_size_and_cut_their_sizes_down(tmp_path):
    layers = [
        layer("Pooling", "cells", "data", "pooling", "kernel_size: 4 stride: 4"),
        layer("PriorBox", "priors", "cells data", "prior_box", "min_size: 2.9"),
        layer("PriorBox", "stated", "cells data", "prior_box", "min_size: 2 img_h: 8 img_w: 16 step: 4"),
    ]
    run = runner(tmp_path, lower(open_checkpoint(write_net(tmp_path, (1, 1, 4, 4), layers)), [(1, 1, 4, 4)]))
    pixels = np.float32([1, 1, 3, 3, 5, 1, 7, 3])
    wanted = [[[pixels / np.tile(size, 4), [0.1] * 8]] for size in ((8, 4), (16, 8))]
    assert_close(run(np.zeros((3, 1, 4, 8))), wanted, 1e-6)


def test_run_never_deals_detections_out_evenly(tmp_path):
    case = Case("caffe/ssd-face-detector")
    (x,), (rows,) = case.arrays("input"), case.arrays("output")
    twice = np.concatenate([x[:1], x[:1]])  # an even number of rows
    with pytest.raises(UsageError, match="--batch-size 1"):
        nnconvert.run(case.file, twice, out=f"{tmp_path}/split/")
    nnconvert.run(case.file, x, out=f"{tmp_path}/each/", batch_size=1)
    for image, file in enumerate(sorted((tmp_path / "each").iterdir())):
        assert_close([np.load(file)[0, :, 1:]], [rows[0, 0][rows[0, 0, :, 0] == image, 1:]])
