"""What tables and plots call the contenders and the cases."""

BACKENDS = ("cpu", "cuda", "triton")

CONTENDERS = {
    **{name: f"`{name}`" for name in BACKENDS},
    "plain": "Cross-entropy",
    "plain-compiled": "Cross-entropy, compiled",
    "plain-liger": "Cross-entropy, Liger",
    "by-hand": "By hand",
    "by-hand-compiled": "By hand, compiled",
    "head-plain": "Unfused",
    "head-chunked": "`F.linear_cross_entropy`",
    "head-liger": "Liger",
    "auto": "With an index",
    "tracked": "With `track`",
}

CASES = {
    "usual": "The usual call",
    "ignored": "One row in 16 ignored",
    "weighted": "Class weights",
    "scaled": "Loss divided by 4",
    "float16": "float16 with `GradScaler`",
    "tracked": "Index from `track`",
}
