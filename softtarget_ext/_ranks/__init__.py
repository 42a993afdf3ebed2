"""Sharing one table between the ranks of a distributed job."""
