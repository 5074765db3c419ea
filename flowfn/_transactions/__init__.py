"""Steps and thread operations that are part of a transaction of the application's."""
