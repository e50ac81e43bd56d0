"""Copies of a run outside its server, and what a run that resumes from one must agree with."""
