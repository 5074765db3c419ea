"""What one search has learned serves another only if that one's snapshot is no older."""

import psycopg

from flowfn import PostgresSaver
from flowfn._savers import item_changes


def test_a_snapshot_does_not_follow_one_that_has_seen_a_commit_more(postgres):
    with postgres.new_schema() as schema, PostgresSaver(postgres.url(schema)) as checkpointer:

        def mark():
            return checkpointer._saver.read(item_changes.mark, may_block=True).result()

        first = mark()
        with psycopg.connect(postgres.url()) as slow:
            slow.execute("SELECT txid_current()")
            postgres.sql("SELECT txid_current()")  # A later one ends first.
            before = mark()
        after = mark()
    assert before.follows(first)
    assert before.follows(before)
    assert after.follows(before)
    assert not before.follows(after)
