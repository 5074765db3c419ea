from tests.trials.bookings import bookings


def test_no_booking_is_left_behind(tmp_path):
    bookings(f"sqlite:///{tmp_path}/runs.db", tmp_path, runs=40, kill_every_ms=400).check()
