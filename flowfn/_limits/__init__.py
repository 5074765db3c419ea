"""`Limit`: a bound on calls that holds for all who share a checkpointer.

A try of a limited step takes a *ticket*, which needs room in one *line* for each of its limits. A
line is a limit together with one of its keys.

    limit       what users declare
    arguments   the key and the cost of a call
    steps       the wrapper, which waits for a ticket, runs the body and gives the ticket back
    desk        one process's tickets, and the thread that takes them to the database together
    ledger      the rules of whose turn it is, within one transaction
    tickets     the rows, and their SQL
    workers     what a worker does for parked runs
    report      what the database says of the limits
"""
