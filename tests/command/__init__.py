"""The ``softtarget`` command."""
