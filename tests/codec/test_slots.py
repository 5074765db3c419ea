import copy

from flowfn._codec.classes import all_slots_of


def test_a_class_may_be_pickled_for_the_first_time_while_its_slots_are_read():
    class Interloper:
        @property
        def __class__(self):  # `isinstance` asks for this, in the middle of the reading.
            copy.copy(Row())
            return Interloper

    class Row:
        __slots__ = ("id",)
        other = Interloper()

    assert list(all_slots_of(Row)) == ["id"]
