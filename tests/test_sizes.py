"""Wherever a trace's conditions hold, its source gives what the traced code would."""

import itertools
import math

import pytest

from gpuact.kernels.sizes import Source, Trace, is_between


def rounded_up(n):
    return 1 << (n - 1).bit_length()


FUNCTIONS = {
    "polynomials": lambda a, b: (a + 3) * (b - a) - 2 * a * a,
    "ceilings": lambda a, b: -(-(6 * a * b + a + 7) // 4) + -(-a // b) + 100 // b,
    "remainders": lambda a, b: (8 * a + 3 * b) % 4 + (1 if (a * b) % 8 else -1) + math.gcd(a % 8, 8),
    "limits": lambda a, b: min(a, 9) * max(b, a // 2) + abs(a - 3 * b),
    "equality": lambda a, b: (a == b) + 2 * (3 * a != 2 * b + 1) + 4 * (7 - 2 * a >= -3 * b) + 8 * (b <= 4),
    "powers of two": lambda a, b: rounded_up(min(16, a)) * b,
    "a guarded division": lambda a, b: a // (b - 5) if b != 5 and a // (b - 5) > 1 else 0,
    "ranges": lambda a, b: a if is_between(-b, a - 12, b) else b,
    "known ranges": lambda a, b: (a % 4 < 4) + (a > 5 and a // 3 > 1) + (a > 2 and b > 2 and a * b > 9),
}


def traced(function, a, b):
    trace = Trace()
    result = function(trace.input("a", a), trace.input("b", b))
    source = Source(trace)
    source.check(otherwise="return None")
    last = f"return {source.name(result)}"
    exec("\n    ".join(["def replay(a, b):", *source.lines, last]), found := {})
    return found["replay"]


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_a_replay_is_right_or_declines(function):
    pairs, served = list(itertools.product(range(1, 25), repeat=2)), 0
    for example in pairs[::7]:
        replay = traced(function, *example)
        assert replay(*example) == function(*example)
        answers = {pair: answer for pair in pairs if (answer := replay(*pair)) is not None}
        assert answers == {pair: function(*pair) for pair in answers}
        served += len(answers)
    assert served > 10 * len(pairs[::7])


def test_a_size_cannot_be_kept_in_a_cache():
    with pytest.raises(TypeError, match="unhashable"):
        hash(Trace().input("a", 3))
