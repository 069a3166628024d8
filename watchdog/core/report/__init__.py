"""Summaries of a job for people: an incident's evidence, and the overview that live views show."""
