"""The limits on a config's size. They stop a wrong or malicious file from using all memory."""

MAX_BYTES = 2**26
MAX_JSON5_BYTES = 2**23
"""The limit for JSON that strict parsers refuse. Its parser is a few hundred times slower."""
MAX_DEPTH = 50
MAX_REPEATED = 1_000_000
"""The limit on the number of values that aliases add."""

TOO_DEEP = f"The config nests more than {MAX_DEPTH} levels deep, or contains itself. Flatten it."
TOO_MANY = (
    f"The config's aliases expand to more than {MAX_REPEATED:,} values. "
    "Pass only its optimizer section."
)
