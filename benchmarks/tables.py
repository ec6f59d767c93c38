"""Markdown tables, and the numbers in them."""


def table(header, rows, labels=1):
    """Markdown, with the first `labels` columns to the left and the others to the right."""
    rule = ["---"] * labels + ["--:"] * (len(header) - labels)
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, rule, *rows))


def number(x):
    """Three digits, which is more than a timing can be trusted for."""
    return f"{float(f'{x:.3g}'):,.0f}" if abs(x) >= 100 else f"{x:.3g}"


def score(x):
    """A return, to four digits or to the unit."""
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.4g}"
