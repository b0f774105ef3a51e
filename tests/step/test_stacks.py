"""Stacking tensors loses none, and each still finds its own entry of a per-weight vector."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from fairseq_tpu.step.stacks import Stacks, group_by_shape

TOO_LARGE = (513, 512)


@given(st.lists(st.sampled_from([(), (3,), (1, 3), (2, 3), TOO_LARGE]), min_size=1, max_size=9))
def test_each_tensor_gets_its_own_entry(shapes):
    stacks = Stacks(shapes, group_by_shape(shapes), SimpleNamespace(count=1), sharded=False)
    tensors = [torch.full(shape, float(index)) for index, shape in enumerate(shapes)]
    joined, vector = stacks.join(tensors), torch.tensor(stacks.order).float()
    assert len(joined) == len(set(shapes) - {TOO_LARGE}) + shapes.count(TOO_LARGE)
    torch.testing.assert_close(stacks.part(joined), tensors)
    for whole, values in ((True, joined), (False, tensors)):
        for pick, value in zip(stacks.pickers(whole), values, strict=True):
            assert torch.equal(pick(vector).expand_as(value), value)
