"""Small PDF and Word files, written without the libraries that read them."""

import io
import zipfile

from matplotlib import rc_context
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

PICTURE = object()
_WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def as_pdf(*pages):
    """A page is a list of lines, among which may be a `PICTURE` that fills it."""
    file = io.BytesIO()
    with rc_context({"pdf.fonttype": 42}), PdfPages(file) as pdf:
        for page in pages:
            figure = Figure()
            for number, line in enumerate(page):
                if line is PICTURE:
                    axes = figure.add_axes((0, 0, 1, 1))
                    axes.imshow([[0, 1], [1, 0]], aspect="auto")
                    axes.set_axis_off()
                else:
                    figure.text(0.1, 0.9 - 0.04 * number, line)
            pdf.savefig(figure)
    return file.getvalue()


def locked(pdf):
    """With the entries of the standard security handler, for a password that nobody has."""
    lock = b"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <%b> /U <%b> >>" % (b"ab" * 32, b"cd" * 32)
    return pdf.replace(b"trailer\n<<", b"trailer\n<< /ID [<01> <01>] " + lock)


def paragraph(text):
    return f'<w:p><w:r><w:t xml:space="preserve">{text}</w:t></w:r></w:p>'


def as_docx(body):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(
            "word/document.xml", f'<w:document xmlns:w="{_WORD}"><w:body>{body}</w:body></w:document>'
        )
    return file.getvalue()
