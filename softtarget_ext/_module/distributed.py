"""Criteria that were pickled in format 1 name this module and its class."""


class Peers:
    """Holds the pickled attributes until ``pickling.py`` has read them."""

    _lost_group: bool
