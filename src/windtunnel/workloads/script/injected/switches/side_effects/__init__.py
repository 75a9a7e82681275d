"""Keeps a check's extra passes from doing what can't be undone afterwards.

What a model prints or logs is discarded (`silence.py`). If it would write anywhere else, or take an item from an
iterator, a first pass is stopped just before it does (`rehearsal.py`), and no check follows.
"""
