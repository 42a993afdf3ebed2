"""The integrations with other libraries."""
