"""Checks of Django's rows, queries and connections, for a process of their own."""

import django
from django.conf import settings
from django.db import connection, connections, models
from django.test.utils import CaptureQueriesContext

from flowfn._codec.identity.table import entry_of
from tests.libraries.table_views import is_cacheable, target, view

settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
django.setup()


class Letter(models.Model):
    to = models.TextField()
    scan = models.FileField()

    class Meta:
        app_label = "post"


with connection.schema_editor() as editor:
    editor.create_model(Letter)
letters = Letter.objects
letters.bulk_create(Letter(to=name, scan="a.png") for name in "ab")
first, second = letters.annotate(twice=models.F("id") * 2).order_by("pk")
deferred = letters.only("id").get(pk=1)


def queries():
    return [
        *(letters.all(), letters.none(), letters.all()[:1], letters.order_by("to")),
        *(letters.filter(to=name).select_for_update() for name in "ab"),
        *(letters.values("to"), letters.values_list("to"), letters.values_list("to", flat=True)),
        *(letters.raw("SELECT * FROM post_letter WHERE id = %s", [n]) for n in (1, 2)),
    ]


with CaptureQueriesContext(connection) as ran:
    entry = entry_of(first)
    key = {"database": "default", "table": "post_letter", "pk": 1}
    assert entry.key(first) == entry.key(deferred) == key != entry.key(second)
    assert entry.key(Letter(pk=1)) is None
    assert entry.columns(deferred) == {"id": 1}
    assert view(first.scan) == {"name": "a.png"}
    assert entry.columns(first) == {"id": 1, "scan": "a.png", "to": "a", "twice": 2}
    made = queries()
    views = [view(query) for query in made]
    assert len(set(map(repr, views))) == len(made) and not any(map(is_cacheable, made))
    assert view(letters) == views[0] and view(letters.filter(pk__in=[])) == views[1]
assert not ran.captured_queries

for query in made:
    list(query)
assert [view(query) for query in made] == views

with connection.cursor() as cursor:
    assert target(cursor) == target(connections["default"]) == {"alias": "default"}
assert target(connection) == {"_alias": "default"}
connection.close()
