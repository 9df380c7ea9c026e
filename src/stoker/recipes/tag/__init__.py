"""Scored character spans, learnt from the links of articles or from span-labelled text."""
