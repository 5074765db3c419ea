"""What a program must give, worked out in plain sequential Python that knows nothing of flowfn."""

from collections import Counter

from tests.trials.random_flows import programs as p
from tests.trials.random_flows.programs import Boom, mix


class Reference:
    """`ending` is the run's. Of each call there are from `fewest` to `most` steps."""

    def __init__(self, program):
        self.fewest, self.most = Counter(), Counter()
        value, error = self.settle(program.body, 0)
        self.ending = ("done", value) if error is None else ("failed", error.args[0])

    def settle(self, node, x):
        try:
            return self.value(node, x), None
        except Boom as error:
            return None, error

    def perhaps(self, nodes, x):
        """These may be cut short at any point."""
        fewest = self.fewest.copy()
        for node in nodes:
            self.settle(node, x)
        self.fewest = fewest

    def value(self, node, x):
        match node:
            case p.Call():
                return self.call(node, x)
            case p.Ask(label):
                return mix("answer", label, x)
            case p.Series(parts):
                for part in parts:
                    x = self.value(part, x)
            case p.Loop(times, body, repeats_argument):
                first = x
                for _ in range(times):
                    x = mix(x, self.value(body, first if repeats_argument else x))
            case p.Choice(even, odd):
                return self.value(odd if x % 2 else even, x)
            case p.Try(body, handler):
                value, error = self.settle(body, x)
                return value if error is None else self.value(handler, error.args[0])
            case p.Futures(calls):
                return self.in_order(calls, x)
            case p.Completed(_, calls):
                endings = [self.settle(call, x) for call in calls]
                return sum(error.args[0] if error else value for value, error in endings)
            case p.Race(_, calls, is_rigged):
                self.perhaps(calls[:-1] if is_rigged else calls, x)
                return self.value(calls[-1], x) if is_rigged else x
            case p.Branches(style, parts):
                return self.branches(style, parts, x)
        return x

    def call(self, call, x):
        self.fewest[call.label, x] += 1
        self.most[call.label, x] += 1
        fails = call.flaky >= call.tries
        if not fails or call.fails_late:
            value = self.value(call.body, x)
        if fails:
            raise Boom(mix("failure", call.label, x))
        return mix(call.label, value)

    def in_order(self, calls, x):
        values = []
        try:
            for call in calls:
                values.append(self.value(call, x))
        except Boom:
            self.perhaps(calls[len(values) + 1 :], x)
            raise
        return mix(*values)

    def branches(self, style, parts, x):
        last = self.settle(parts[-1], x)
        if style == "group" and last[1] is not None:
            self.perhaps(parts[:-1], x)
            raise last[1]
        endings = [*(self.settle(part, x) for part in parts[:-1]), last]
        for _, error in endings:
            if error is not None:
                raise error
        return mix(*(value for value, _ in endings))
