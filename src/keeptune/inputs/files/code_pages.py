"""Which legacy encodings could have written some text.

charset-normalizer tells scripts apart well, but not the Latin code pages, which differ in a few
letters: it reads short French as Baltic. Those are told apart here by the alphabets they yield.
"""

import re

_WESTERN = ("àâæçéèêëîïôœùûüÿ", "äöüßé", "áéíñóúüçàèòï", "áâãàçéêíóôõú", "àèéìòùó", "åäöæøé", "áðéíóúýþæö")
_CENTRAL = ("ąćęłńóśźż", "áčďéěíňóřšťúůýžäľĺôŕ", "áéíóöőúüű", "ăâîşţ", "čćđšž")
# The likeliest first.
_LATIN_PAGES = {
    "cp1252": _WESTERN,
    "cp1250": _CENTRAL,
    "cp1254": ("çğıi̇öşüâî",),
    "cp1257": ("ąčęėįšųūž", "āčēģīķļņšūž"),
    "mac_roman": _WESTERN,
    "cp850": _WESTERN,
}
_OTHER_PAGES = ["cp1251", "koi8_r", "cp866", "cp1253", "cp1255", "cp1256", "cp874"]
_OTHER_PAGES += ["cp932", "euc_jp", "gb18030", "cp950", "cp949"]
_HIRAGANA = re.compile("[ぁ-ん]")

_LETTER = r"[^\W\d_ªºµ¹²³¼½¾]"
_ACCENTED = re.compile(rf"(?![A-Za-z]){_LETTER}")
# What a wrong code page makes of words: a run with no plain letter, a sign inside, a capital after
# a small letter, or box drawing.
_GARBLED = re.compile(
    r"[^\x00-\x7f\xa0‘’“”«»–—…•]{4}"
    rf"|{_LETTER}[^\w\s\x00-\x7f‘’“”–—…´·•°×®™©«»\xad]{_LETTER}"
    rf"|[¹³]{_LETTER}|[a-z][À-ÖØ-ÞŠŒŽŸ]|[\u2500-\u259f]"
)


def candidates(sample: bytes) -> list[str]:
    """One encoding if the sample is clear, several if it is ambiguous, none if nothing fits."""
    latin = {page: text for page in _LATIN_PAGES if (text := _clean_text(sample, page))}
    one_language = [page for page, text in latin.items() if _fits(text, _LATIN_PAGES[page])]
    if "cp1252" in one_language:
        return ["cp1252"]
    if "cp1252" in latin:
        # English with names from several languages fits no one alphabet, so cp1252 stays possible.
        return [*one_language, "cp1252"]
    return _distinct(sample, one_language or _other_scripts(sample))


def _clean_text(sample: bytes, page: str) -> str | None:
    try:
        text = sample.decode(page)
    except UnicodeDecodeError:
        return None
    foreign = len(text) - len(text.encode("ascii", "ignore"))
    return text if len(_GARBLED.findall(text)) <= foreign // 50 else None


def _fits(text: str, alphabets: tuple[str, ...]) -> bool:
    letters = set("".join(_ACCENTED.findall(text)).lower())
    return any(letters <= set(alphabet) for alphabet in alphabets)


def _other_scripts(sample: bytes) -> list[str]:
    from charset_normalizer import from_bytes

    matches = list(from_bytes(sample, cp_isolation=_OTHER_PAGES, preemptive_behaviour=False))
    if not matches:
        return []
    # Japanese is full of kana, which other text does not yield by chance.
    kana = [m.encoding for m in matches if len(_HIRAGANA.findall(str(m))) > 3 and m.encoding == "cp932"]
    if kana:
        return kana
    best = matches[0]
    close = [
        m.encoding for m in matches if m.chaos <= best.chaos + 0.01 and m.coherence >= best.coherence - 0.05
    ]
    # A page that merely decodes the bytes, into no known language, proves nothing.
    return close if best.coherence > 0 or best.multi_byte_usage > 0.1 else [*close, "cp1252"]


def _distinct(sample: bytes, pages: list[str]) -> list[str]:
    by_text: dict[str, str] = {}
    for page in pages:
        by_text.setdefault(sample.decode(page, "replace"), page)
    return list(by_text.values())
