"""Fit the polynomials of the elementary functions.

python tools/fit_coefficients.py > kernels/math/coefficients.py
"""

from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]

# The constant in s = a / (a + c), which maps the normal distribution's tail onto [0, 1).
TAIL_SCALE = 4.5
# The float32 table of a·Φ(−a) has a piece around each quarter. Past FAR_TAIL its relative error grows.
PIECES, PIECE_TERMS, FAR_TAIL = 32, 6, 5.375
# Closer to 0 than this, the Laplace activation has a fit of its own.
LAPLACE_NEAR = 0.5
PRECISION = {32: 24, 64: 53}


class Fit(NamedTuple):
    name: str
    meaning: str
    exact: Function
    sensitivity: Function
    """The relative error of the function that is served, per unit of error in the polynomial."""
    interval: dict[int, tuple[float, float]]
    terms: dict[int, int]


def both(low: float, high: float) -> dict[int, tuple[float, float]]:
    return {32: (low, high), 64: (low, high)}


def distance(s: mp.mpf) -> mp.mpf:
    return TAIL_SCALE * s / (1 - s)


def mills(s: mp.mpf) -> mp.mpf:
    return mp.ncdf(-distance(s)) * mp.exp(distance(s) ** 2 / 2)


def moment(a: mp.mpf) -> mp.mpf:
    return a * mp.ncdf(-a)


def laplace(x: mp.mpf) -> mp.mpf:
    return mp.ncdf((x - mp.mpf("0.707107")) / mp.mpf("0.282095"))


def log1p_fit(name: str, low: float, high: float, terms: dict[int, int]) -> Fit:
    return Fit(
        name,
        f"log(1 + f) = f + f²·P(f) for f in [{low}, {high}]",
        lambda f: (mp.log1p(f) - f) / f**2,
        lambda f: f**2 / mp.log1p(f),
        both(low, high),
        terms,
    )


FITS = [
    Fit(
        "EXP2",
        "2^r = 1 + r·P(r) for |r| ≤ 1/2",
        lambda r: (2**r - 1) / r,
        lambda r: r / 2**r,
        both(-0.5, 0.5),
        {32: 6, 64: 11},
    ),
    Fit(
        "EXPM1",
        "exp(r) − 1 = r + r²·P(r) for |r| ≤ log(2)/2",
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / mp.expm1(r),
        both(-0.3466, 0.3466),
        {32: 5, 64: 10},
    ),
    log1p_fit("LOG_NEAR_ONE", -0.293, 0.415, {32: 9, 64: 20}),
    log1p_fit("LOG_UP_TO_TWO", 0, 1, {32: 9, 64: 20}),
    Fit(
        "SINE",
        "sin(r) = r + r³·P(r²) for |r| ≤ π/2",
        lambda t: (mp.sin(mp.sqrt(t)) / mp.sqrt(t) - 1) / t,
        lambda t: t * mp.sqrt(t) / mp.sin(mp.sqrt(t)),
        both(0, 2.5),
        {32: 4, 64: 8},
    ),
    Fit(
        "NORMAL_TAIL",
        "Φ(−a) = exp(−a²/2)·(1/2 + s·P(s)) with s = a / (a + TAIL_SCALE); errors are over max(1, a²/2)",
        lambda s: (mills(s) - 0.5) / s,
        lambda s: s / mills(s) / max(1, distance(s) ** 2 / 2),
        {32: (0, 12 / (12 + TAIL_SCALE)), 64: (0, 37 / (37 + TAIL_SCALE))},
        {32: 8, 64: 20},
    ),
    Fit(
        "FAR_TAIL_LOG2",
        "a·Φ(−a) = 2^P(a) for a from FAR_TAIL to 12; errors are over a²",
        lambda a: mp.log(moment(a), 2),
        lambda a: mp.ln2 / a**2,
        {32: (FAR_TAIL, 12)},
        {32: 7},
    ),
    Fit(
        "LAPLACE_LOG2",
        "laplace(x) = laplace(0)·2^(x·P(x)) for |x| ≤ LAPLACE_NEAR; errors are over max(1, 8|x|)",
        lambda x: mp.log(laplace(x) / laplace(0), 2) / x,
        lambda x: mp.ln2 * x / max(1, 8 * abs(x)),
        both(-LAPLACE_NEAR, LAPLACE_NEAR),
        {32: 10, 64: 24},
    ),
]


def piece_fit(centre: float) -> Fit:
    """a·Φ(−a) by the distance from `centre`. The first piece has no constant term, and P is the rest."""
    return Fit(
        "",
        "",
        lambda t: moment(centre + t) if centre else mp.ncdf(-t),
        lambda t: (1 if centre else t) / moment(centre + t) / max(1, (centre + t) ** 2 - 1),
        {32: (-1 / 8 if centre else 0, 1 / 8)},
        {32: PIECE_TERMS - (not centre)},
    )


def minimax(points: list, wanted: list, weights: list, powers: range) -> list:
    """Remez's exchange on a grid: the coefficients of `powers` with the least weighted error."""
    size = len(powers) + 1
    chosen = [(2 * k + 1) * len(points) // (2 * size) + 1 for k in range(size)]
    for _ in range(8):
        # A weight changes sign with its lowest power, which keeps the errors alternating across 0.
        sides = [mp.sign(points[i]) ** powers[0] * (-1) ** k / abs(weights[i]) for k, i in enumerate(chosen)]
        rows = [[points[i] ** p for p in powers] + [side] for i, side in zip(chosen, sides, strict=True)]
        *coefficients, _ = mp.lu_solve(rows, [wanted[i] for i in chosen])
        errors = [
            (polynomial(coefficients, x) * x ** powers[0] - y) * abs(weight) * mp.sign(x) ** powers[0]
            for x, y, weight in zip(points, wanted, weights, strict=True)
        ]
        chosen = alternating_peaks(errors, size)
    return coefficients


def alternating_peaks(errors: list, count: int) -> list[int]:
    peaks = [0]
    for i, error in enumerate(errors):
        if error * errors[peaks[-1]] < 0:
            peaks.append(i)
        elif abs(error) > abs(errors[peaks[-1]]):
            peaks[-1] = i
    while len(peaks) > count + 1:
        weakest = min(range(len(peaks) - 1), key=lambda k: abs(errors[peaks[k]] - errors[peaks[k + 1]]))
        del peaks[weakest : weakest + 2]
    if len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def polynomial(coefficients: list, x: mp.mpf) -> mp.mpf:
    result = mp.mpf(0)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


def solve(fit: Fit, bits: int) -> tuple[list[float], float]:
    """Coefficients from the constant term up, and the worst error in units of 2^-precision."""
    (low, high), terms = fit.interval[bits], fit.terms[bits]
    count = 12 * terms
    points = [
        (low + high - (high - low) * mp.cospi(mp.mpf(2 * k + 1) / (2 * count))) / 2 for k in range(count)
    ]
    left, weights = [fit.exact(x) for x in points], [fit.sensitivity(x) for x in points]
    rounded: list[float] = []
    # The low terms are rounded one at a time, so that the rest can make up for their rounding.
    while len(rounded) < terms:
        first = len(rounded)
        coefficients = minimax(points, left, weights, range(first, terms))
        for power, coefficient in enumerate(coefficients[: 1 if first < 3 else terms], first):
            with mp.workprec(PRECISION[bits]):
                rounded.append(float(+coefficient))
            left = [y - rounded[-1] * x**power for x, y in zip(points, left, strict=True)]
    worst = max(abs(y * weight) for y, weight in zip(left, weights, strict=True))
    return rounded, float(worst * 2 ** PRECISION[bits])


def tail_table() -> list[str]:
    pieces, errors = zip(*(solve(piece_fit(piece / 4), 32) for piece in range(PIECES)), strict=True)
    rows = (", ".join(f"{c:+.8e}".replace("e+", "e") for c in [0, *piece][-PIECE_TERMS:]) for piece in pieces)
    return [
        "",
        "# a·Φ(−a) = P(a − n/4) in row n; errors are over max(1, a² − 1)",
        f"TAIL_PIECES = (  # fitted within {max(errors[: round(4 * FAR_TAIL)]):.2f} ε up to FAR_TAIL",
        *(f"    ({row})," for row in rows),
        ")",
    ]


@mp.workdps(60)
def generate() -> str:
    lines = [
        '"""Polynomials by float width, constant term first. Written by tools/fit_coefficients.py."""',
        "",
        f"TAIL_SCALE = {TAIL_SCALE}",
        f"FAR_TAIL = {FAR_TAIL}",
        f"LAPLACE_NEAR = {LAPLACE_NEAR}",
        f"LAPLACE_AT_ZERO = {float(laplace(0))}",
    ]
    for fit in FITS:
        lines += ["", f"# {fit.meaning}", f"{fit.name} = {{"]
        for bits in fit.terms:
            coefficients, error = solve(fit, bits)
            lines += [f"    {bits}: (  # fitted within {error:.2f} ε"]
            lines += [f"        {coefficient!r}," for coefficient in coefficients] + ["    ),"]
        lines += ["}"]
    return "\n".join(lines + tail_table()) + "\n"


if __name__ == "__main__":
    print(generate(), end="")
