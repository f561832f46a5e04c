"""The methods as their definitions read, in exact fractions and plain loops. A case is (probabilities, u)."""

from fractions import Fraction
from math import ceil, floor, inf


def interval_order(p):
    order = [p.index(max(p))]
    while len(order) < len(p):
        neighbours = [grade for grade in (min(order) - 1, max(order) + 1) if 0 <= grade < len(p)]
        order.append(max(neighbours, key=lambda grade: (p[grade], -grade)))
    return order


def score(method, p, y, u, raps_lambda=Fraction(1, 100), k_reg=1):
    if method == "lac":
        return 1 - p[y]
    if method == "ordinal":
        order = interval_order(p)
        return sum(p[grade] for grade in order[: order.index(y)]) + u * p[y]
    likelier = [other for other in p if other > p[y]]
    return sum(likelier) + u * p[y] + (raps_lambda * max(0, len(likelier) + 1 - k_reg) if method == "raps" else 0)


def threshold(scores, alpha):
    k = ceil((len(scores) + 1) * (1 - Fraction(str(alpha))))
    return sorted(scores)[k - 1] if k <= len(scores) else inf


def prediction_set(method, p, u, q, **raps):
    top = {p.index(max(p))} if method == "ordinal" else {y for y in range(len(p)) if p[y] == max(p)}
    return top | {y for y in range(len(p)) if score(method, p, y, u, **raps) <= q}


def finding_state(members, rate, calibration, p):
    """Before the steps against contradictions. `calibration` holds (probabilities, label)."""

    def f(probabilities):
        return sum(probabilities[y] for y in members)

    def jth(values):
        j = floor((len(values) + 1) * Fraction(str(rate)))
        return sorted(values)[j - 1] if j else -inf

    is_out = f(p) < jth([f(other) for other, label in calibration if label in members])
    is_in = -f(p) < jth([-f(other) for other, label in calibration if label not in members])
    return "undetermined" if is_in == is_out else "ruled_in" if is_in else "ruled_out"


def without_contradictions(states, findings, kept):
    while True:
        before = dict(states)
        for name, members in findings.items():
            open_part = any(other <= members and states[part] != "ruled_out" for part, other in findings.items())
            if states[name] == "ruled_out" and (members & kept or open_part):
                states[name] = "undetermined"
            if states[name] == "ruled_in" and not members & kept:
                states[name] = "undetermined"
        if states == before:
            return states
