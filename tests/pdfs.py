"""Writes small PDFs."""

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

PICTURE = b"BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI"  # a page of one grey pixel


def _dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def pdf_of(*pages):
    """A PdfWriter with these pages. Each is a line of text, or the bytes of a content stream."""
    writer = PdfWriter()
    names = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}
    font = _dictionary(**{key: NameObject(name) for key, name in names.items()})
    for content in pages:
        page = writer.add_blank_page(300, 300)
        page[NameObject("/Resources")] = _dictionary(Font=_dictionary(F=font))
        stream = DecodedStreamObject()
        is_text = isinstance(content, str)
        stream.set_data(f"BT /F 12 Tf 20 200 Td ({content}) Tj ET".encode() if is_text else content)
        page.replace_contents(stream)
        page.compress_content_streams()
    return writer
