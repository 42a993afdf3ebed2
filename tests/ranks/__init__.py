"""Tables shared between processes."""
