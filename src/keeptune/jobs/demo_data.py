"""The demo's training data: invented airport weather reports in the coded METAR and TAF style.

The format is far from English prose and strict enough to be picked up in a few steps. A row is an
observation followed by a forecast for the same airport:

    METAR EGLL 141250Z 24012KT 6000 -RA BKN008 11/10 Q1002
    TAF EGLL 1413/1422 24012KT 9999 SCT030
    TEMPO 1415/1418 0400 FG OVC001=
"""

import random

_AIRPORTS = ("EGLL", "EHAM", "EDDF", "LFPG", "LEMD", "LIRF", "LSZH", "EKCH", "ENGM", "EIDW", "LOWW", "EPWA")

# Visibility in metres, weather and cloud cover; then the cloud base's range, in hundreds of feet.
_FAIR = (("9999 FEW", 25, 45), ("9999 SCT", 20, 40), ("9999 BKN", 15, 35))
_POOR = (("6000 -RA BKN", 8, 15), ("4000 RA OVC", 5, 12), ("3000 BR BKN", 3, 8), ("0400 FG OVC", 1, 2))


def demo_rows(count: int, seed: int = 0) -> list[dict[str, str]]:
    """Return `count` distinct rows. A larger count with the same seed starts with the same rows."""
    if count < 0:
        raise ValueError(f"count must not be negative, got {count}")
    rng = random.Random(seed)
    texts: dict[str, None] = {}
    while len(texts) < count:
        texts[_report(rng)] = None
    return [{"text": text} for text in texts]


def _report(rng: random.Random) -> str:
    airport = rng.choice(_AIRPORTS)
    day, hour = f"{rng.randint(1, 28):02}", rng.randint(0, 13)
    wind = f"{rng.randrange(10, 361, 10):03}{rng.randint(3, 18):02}KT"
    fair = rng.random() < 0.5
    temperature = rng.randint(8, 24)
    dew_point = temperature - (rng.randint(3, 8) if fair else rng.randint(0, 1))
    pressure = rng.randint(1012, 1030) if fair else rng.randint(1000, 1012)
    return (
        f"METAR {airport} {day}{hour:02}50Z {wind} {_sky(rng, fair)} "
        f"{temperature:02}/{dew_point:02} Q{pressure}\n"
        f"TAF {airport} {day}{hour + 1:02}/{day}{hour + 10:02} {wind} {_sky(rng, fair=True)}\n"
        f"TEMPO {day}{hour + 3:02}/{day}{hour + 6:02} {_sky(rng, fair=False)}="
    )


def _sky(rng: random.Random, fair: bool) -> str:
    conditions, lowest, highest = rng.choice(_FAIR if fair else _POOR)
    return f"{conditions}{rng.randint(lowest, highest):03}"
