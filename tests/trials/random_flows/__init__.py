"""Generated flows, stopped at random commits and resumed, end as if nothing had happened.

`programs` makes a program from a seed, and `reference` says what it must give. `flows` runs it on
flowfn, `attempts` watches each attempt, `post` accounts for messages, answers and timers, and
`trial` stops, resumes, redoes and judges.
"""
