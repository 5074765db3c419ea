"""`python -m flowfn` is the `flowfn` command."""

from flowfn._cli import main

if __name__ == "__main__":
    main()
