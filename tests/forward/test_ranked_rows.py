import numpy as np

from nnconvert._forward.ranked_rows import in_order_of
from nnconvert._model.dtype import FLOAT32
from nnconvert._model.graph import Port

BOXES, SCORES = np.array([[5.0, 9], [1, 2], [7, 3], [4, 4]]), np.array([0.9, 0.5, 0.5, 0.1])
SWAP = [0, 2, 1, 3]


def ports(first_axis):
    return [Port("boxes", FLOAT32, (4, 2), (first_axis, 2)), Port("scores", FLOAT32, (4,), (first_axis,))]


def test_rows_with_tied_scores_may_change_places():
    assert (in_order_of([BOXES, SCORES], [BOXES[SWAP], SCORES], ports(None))[0] == BOXES).all()


def test_an_output_that_squeeze_left_without_axes_is_no_list():
    assert in_order_of([np.array(1.0)], [np.array(2.0)], ports(None)[1:]) == [2]


def test_samples_of_a_batch_may_not():
    assert (in_order_of([BOXES, SCORES], [BOXES[SWAP], SCORES], ports("batch"))[0] == BOXES[SWAP]).all()


def test_rows_that_are_ranked_wrongly_may_not():
    assert (in_order_of([BOXES, SCORES], [BOXES[::-1], SCORES[::-1]], ports(None))[0] == BOXES[::-1]).all()
