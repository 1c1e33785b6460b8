"""Write a report as Markdown, LaTeX and PDF, escaping its text for each."""

import dataclasses
import re
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from adactflow import files
from adactflow.experiments.table import Column
from adactflow.plotting import figures

TITLE = "Comparison"
LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "#$%&_{}"},
        # At the start of a row, these would be arguments of the preceding command.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
    }
)
LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,iftex}
\setlength{\parindent}{0pt}
\setlength{\parskip}{1em}"""
# The first page of the PDF is monospaced text. Sizes are in inches.
PDF_FONT_SIZE, CHARACTER_WIDTH, LINE_HEIGHT, PAGE_MARGIN = 8, 0.068, 0.14, 0.4
MIN_PDF_LINE_LENGTH = 105


class ReportFigure(NamedTuple):
    figure: Figure
    caption: str
    png_name: str
    pdf_name: str


@dataclasses.dataclass(frozen=True)
class Report:
    """The content of a report. Its text is not escaped."""

    summary: str
    table: list[Column]
    warnings: list[str]
    method: list[str]
    figures: list[ReportFigure]

    @property
    def paragraphs(self) -> list[str]:
        return [*self.warnings, *self.method]


def write_documents(report: Report, output_directory: Path) -> None:
    files.write_file(output_directory / "report.md", _format_markdown(report))
    files.write_file(output_directory / "table.tex", _format_latex_table(report.table))
    files.write_file(output_directory / "report.tex", _format_latex(report))
    write_figures(report, output_directory)


def write_figures(report: Report, output_directory: Path) -> None:
    """Write each figure as PNG and PDF, and report.pdf."""
    with files.open_atomically(output_directory / "report.pdf") as file, PdfPages(file) as pages:
        pages.savefig(_draw_text_page(report))
        for figure, _, png_name, pdf_name in report.figures:
            figures.save_figure(figure, output_directory / png_name)
            figure.set_layout_engine("none")  # keeps the layout, which takes most of the time
            with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers reject Type 3 fonts
                figures.save_figure(figure, output_directory / pdf_name)
            pages.savefig(figure)


def format_markdown_table(table: Sequence[Column]) -> str:
    header, *rows = _align_cells(table, _escape_markdown)
    rule = [
        "-" * (len(cell) - 1) + (":" if column.is_numeric else "-")
        for cell, column in zip(header, table, strict=True)
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def _align_cells(table: Sequence[Column], escape: Callable[[str], str]) -> list[tuple[str, ...]]:
    """Return the header and the rows, with the cells of each column padded to one width."""
    padded_columns = []
    for column in table:
        cells = [escape(cell) for cell in (column.header, *column.cells)]
        width, pad = max(map(len, cells)), str.rjust if column.is_numeric else str.ljust
        padded_columns.append([pad(cell, width) for cell in cells])
    return list(zip(*padded_columns, strict=True))


def _format_markdown(report: Report) -> str:
    sections = [
        f"# {TITLE}",
        _escape_markdown(report.summary),
        format_markdown_table(report.table),
        *map(_escape_markdown, report.paragraphs),
        *(f"![{figure.caption}]({figure.png_name})" for figure in report.figures),
    ]
    return "\n\n".join(sections) + "\n"


def _format_latex_table(table: Sequence[Column]) -> str:
    def format_cells(column: Column) -> list[str]:
        cells = [_escape_latex(cell) for cell in column.cells]
        if column.is_numeric:
            cells = [cell.replace("+/-", r"$\pm$").replace("-", "$-$") for cell in cells]
        return [_escape_latex(column.header), *cells]

    rows = zip(*map(format_cells, table), strict=True)
    header, *lines = (" & ".join(cells) + r" \\" for cells in rows)
    alignment = "".join("r" if column.is_numeric else "l" for column in table)
    begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *lines, r"\bottomrule", end, ""])


def _format_latex(report: Report) -> str:
    body = "\n\n".join(
        [
            rf"\section*{{{TITLE}}}",
            _escape_latex(report.summary),
            r"\resizebox{\linewidth}{!}{\input{table.tex}}",
            *map(_escape_latex, report.paragraphs),
            *(rf"\includegraphics[width=\linewidth]{{{f.pdf_name}}}" for f in report.figures),
        ]
    )
    # pdfLaTeX stops at a character that it has no glyph for, so it prints the code point instead.
    characters = sorted(set(body + _format_latex_table(report.table)))
    fallbacks = [
        rf"\ifcsname u8:\detokenize{{{character}}}\endcsname\else"
        rf"\DeclareUnicodeCharacter{{{ord(character):04X}}}{{U+{ord(character):04X}}}\fi"
        for character in characters
        if not character.isascii()
    ]
    encoding = [r"\ifpdftex", r"\usepackage[T1]{fontenc}", *fallbacks, r"\fi"]
    return "\n".join([LATEX_PREAMBLE, *encoding, r"\begin{document}", body, r"\end{document}", ""])


def _draw_text_page(report: Report) -> Figure:
    header, *rows = ("  ".join(cells) for cells in _align_cells(report.table, _normalize_spaces))
    width = max(len(header), MIN_PDF_LINE_LENGTH)
    table = "\n".join([header, "─" * len(header), *rows])
    summary, *paragraphs = (textwrap.fill(p, width) for p in (report.summary, *report.paragraphs))
    text = "\n\n".join([TITLE, summary, table, *paragraphs])
    page_width = width * CHARACTER_WIDTH + 2 * PAGE_MARGIN
    page_height = len(text.splitlines()) * LINE_HEIGHT + 2 * PAGE_MARGIN
    figure = Figure((page_width, page_height))
    position = PAGE_MARGIN / page_width, 1 - PAGE_MARGIN / page_height
    figure.text(*position, text, va="top", family="monospace", size=PDF_FONT_SIZE, parse_math=False)
    return figure


def _normalize_spaces(text: str) -> str:
    """Replace line breaks and other control characters, such as those of a colored error."""
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&#!~$]|\b_+|_+\b", _add_backslashes, _normalize_spaces(text))


def _add_backslashes(match: re.Match[str]) -> str:
    return "".join(f"\\{character}" for character in match[0])


def _escape_latex(text: str) -> str:
    escaped = _normalize_spaces(text).translate(LATEX_ESCAPES)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these form ligatures
