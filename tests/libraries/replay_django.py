"""Django's rows and queries in flows that are resumed, for a process of their own."""

import django
import pytest
from django.conf import settings
from django.db import connection, models

from flowfn import FlowWarning
from tests.engine.replays import replay

# Shared, as a task may run on another thread.
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": "file:post?mode=memory&cache=shared"}
settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["django.contrib.contenttypes"])
django.setup()


class Letter(models.Model):
    to = models.TextField()
    is_sent = models.BooleanField(default=False)

    class Meta:
        app_label = "contenttypes"  # A row can be stored only if its app is installed.


def send(letter):
    letter.is_sent = True
    letter.save()


def check(said, *expected):
    assert all(part in said for part in expected) if expected else not said, said


with connection.schema_editor() as editor:
    editor.create_model(Letter)
letters = Letter.objects
letters.bulk_create(Letter(to=name) for name in "abc")

pending = letters.filter(is_sent=False).order_by("pk")
check(replay(lambda: pending[:1], lambda: pending[:1], send), "mismatch", "`item.id`", ".map(")
check(replay(letters.all, letters.all, send))
check(replay(letters.all, lambda: letters.only("id")))
with pytest.raises(FlowWarning, match=r"set `item\.to` and did not save"):
    replay(letters.all, letters.all, lambda letter: setattr(letter, "to", "y"))

check(replay(lambda: [letters.filter(to="a")], lambda: [letters.filter(to="a")], list))
check(
    replay(lambda: [letters.filter(to="a")], lambda: [letters.filter(to="b")], list),
    *("mismatch", "`item.parameters`"),
)


def readdressed():
    letters.update(to="z")
    return letters.all()


check(replay(letters.all, letters.all, asks=True))
check(replay(letters.all, readdressed, asks=True), "mismatch", "`value.to`")
check(replay(lambda: [connection], lambda: [connection], lambda it: it.cursor().close()))
connection.close()
