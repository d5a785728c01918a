"""Reads and validates users' input files: JSON Lines, a JSON array, indented JSON, and events as CSV.

`reader.MessageReader` is the entry point. It detects the format, splits the file with `json_texts` or `csv_events`,
and decodes each message. `csv_rows` and `csv_features` parse CSV text, `csv_options` maps headers and ratings, and
`csv_items` reads a file of item features. `validation` and `diagnostics` implement `pathrank validate`, and `events`
the public `read_events`.
"""
