"""The built-in models, for commands that must not wait for torch. The classes are in `models`."""

PATTERNS = ("symmetry", "antisymmetry", "inversion", "composition")
# Each model's name, with the patterns that its bare formula cannot express.
MODELS: dict[str, tuple[str, ...]] = {
    "rescal": (),
    "distmult": ("antisymmetry", "inversion", "composition"),
    "complex": ("composition",),
    "transe": ("symmetry",),
    **dict.fromkeys(("transh", "transr", "transd", "rotate", "tucker"), ()),
}
