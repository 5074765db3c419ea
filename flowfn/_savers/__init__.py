"""Where runs are kept. The SQL is written once; each database adds a dialect and a driver."""
