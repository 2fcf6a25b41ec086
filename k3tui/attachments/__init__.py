"""Reads what the app's `@path` and `run --file` attach: text files, PDFs, folders and globs."""
