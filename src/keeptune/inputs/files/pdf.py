"""The text of a PDF, as PDFium extracts it. Pictures of text are not read."""

from contextlib import closing
from typing import IO, Any

from keeptune.errors import first_line, listed
from keeptune.inputs.files.records import Reading, Unreadable

# Scanners stamp their name or a page number on the picture.
_STAMP_CHARACTERS = 80
# PDFium puts these in place of the hyphen and the line end within a word.
_WORD_BREAKS = dict.fromkeys([0x02, 0xFFFE])


def text(file: IO[bytes], reading: Reading) -> str:
    import pypdfium2

    pages, scanned = [], []
    try:
        with closing(pypdfium2.PdfDocument(file)) as document:
            for index in range(len(document)):
                with closing(document[index]) as page:
                    words = page.get_textpage().get_text_range().translate(_WORD_BREAKS).strip()
                    if len(words) <= _STAMP_CHARACTERS and _pictured_share(page) > (0.5 if words else 0):
                        scanned.append(str(index + 1))
                    pages.append(words)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise Unreadable(reading.file, "a locked PDF. Save a copy with no password") from None
        raise Unreadable(reading.file, f"a damaged PDF ({first_line(error)}). Export it again") from None
    if len(scanned) == len(pages) or not any(pages):
        raise Unreadable(reading.file, "a PDF with no text, such as a scan. Run text recognition (OCR) on it")
    if scanned:
        reading.note(
            f"the pictures that fill page{'s' * (len(scanned) > 1)} {listed(scanned, 12)} are not read. "
            "If they are scans, run text recognition (OCR) on the file."
        )
    return "\n\n".join(filter(None, pages))


def _pictured_share(page: Any) -> float:
    import pypdfium2

    boxes = (one.get_bounds() for one in page.get_objects([pypdfium2.raw.FPDF_PAGEOBJ_IMAGE]))
    area = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    return area / max(1.0, page.get_width() * page.get_height())
