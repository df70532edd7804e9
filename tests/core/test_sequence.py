import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clickpen.core.sequence import Seq


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)), st.slices(8))
def test_behaves_as_a_list_does(items, more, part):
    seq = Seq(items)
    assert list(seq.extend(more)) == items + more
    assert list(seq) == items
    assert list(seq[part]) == items[part]
    assert [seq[i] for i in range(-len(items), len(items))] == items * 2
    assert (seq == Seq(more)) == (items == more)
    assert hash(seq) == hash(Seq(items))
    with pytest.raises(IndexError):
        seq[len(items)]


def test_stages_share_their_items():
    short = Seq("ab")
    assert short.append("c").append("d")[:2] is short


def test_length_is_not_bounded_by_the_stack():
    long = Seq(range(200_000))
    assert copy.copy(long) == long
