"""python -m tests.trials.random_flows --flows 20000 [--seed N]"""

import argparse
import logging
import sys

from tests.trials.random_flows.trial import random_flows, setup_of


def show(seed, problems):
    print(f"--flows 1 --seed {seed}: {'; '.join(problems)}\n  {setup_of(seed)}", file=sys.stderr)


parser = argparse.ArgumentParser(description="Stop generated flows at random commits, and resume.")
parser.add_argument("--flows", type=int, default=20_000)
parser.add_argument("--seed", type=int, default=0, help="the first flow's seed")
options = parser.parse_args()

logging.getLogger("flowfn").setLevel(logging.ERROR)  # The programs leave failures unread.
report = random_flows(options.flows, options.seed, on_failure=show)
print(report)
sys.exit(bool(report.failures))
