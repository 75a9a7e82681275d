"""Blocks as HTML, Markdown and PNG. Users' text is escaped here."""
