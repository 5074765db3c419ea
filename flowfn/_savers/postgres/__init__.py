"""The PostgreSQL driver. Importing any of its modules imports psycopg."""
