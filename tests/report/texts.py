"""Names that mean something to LaTeX, Markdown, HTML, matplotlib or a file system."""

AWKWARD = [
    "_lead $x^2$ 50% & #1",
    r"[1] \input{x} ~^<b>|\|`c`",
    "*σ γ ± − × ² é ą ≈*",
    '図 Привет\n\nnext -- "q"',
    "../../[a](http://b.invalid) ![c](d) &amp; --> www.e.invalid",
]
