"""Learners, and how to build, load and act with any algorithm of the table."""
