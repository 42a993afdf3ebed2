"""The kinds of table: what each keeps of a sample, and how it is saved and loaded."""
